"""Plants a fault of the catalogue in a model's graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from layerdiff.analysis.causes.candidates import list_suspects
from layerdiff.analysis.causes.suspect import Suspect, changes_of
from layerdiff.engine.token_faults import TOKEN_FAULTS
from layerdiff.errors import InputError
from layerdiff.faults.catalogue import list_faults
from layerdiff.faults.definition import Site
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.report.text import shortened

_EXAMPLE_RUN = Run.from_calls([[0] * 37, [0] * 19, *[[0]] * 8])  # some faults exist only where there are several calls
_ERRORS = (1.0, 1e-3, math.inf)  # some forms are offered only for an error that is small, or is not finite
_ONSET = 16  # for the faults that begin at a position


def plant(model: Model, request: str) -> tuple[Model, str]:
    """The faulty model, and the fault in words. `request` is `ID`, or `ID:NAME=VALUE;NAME=VALUE`."""
    fault_id, _, rest = request.partition(":")
    wanted = {
        name.strip(): value.strip() for name, _, value in (each.partition("=") for each in rest.split(";") if each)
    }
    if fault_id in TOKEN_FAULTS:
        raise InputError(f"{fault_id} takes no settings, and is only for `generate` and `serve`, which read text.")
    fault = next((each for each in list_faults() if each.id == fault_id), None)
    if fault is None:
        raise InputError(f"{fault_id!r} is not a fault of the forward pass. `layerdiff faults` lists their ids.")
    graph, last = model.graph, model.graph["logits"]
    site = Site(last, last.operation, graph, model.store, _EXAMPLE_RUN, onsets=(_ONSET,))
    suspects = [
        suspect
        for error in _ERRORS
        for suspect in list_suspects(replace(site, error=error), list(graph), graph, [fault])
    ]
    if not suspects:
        raise InputError(
            f"{fault_id} has no form to plant in {model.name}: it needs an operation that this model lacks, or "
            "numbers from a trace. Choose another fault."
        )
    for suspect in _matching(sorted(suspects, key=lambda each: each.rare), wanted, graph.layers):
        if changes := changes_of([suspect], graph, graph.nodes):
            return replace(model, graph=graph.edited(changes)), _in_words(suspect)
    forms = shortened((_settings(each.params) or "no settings" for each in suspects), 12)
    roles = shortened((role for each in suspects for role in each.edits), 30)
    raise InputError(
        f"{request!r} matches no form of {fault_id}. It has: {forms}. Any of them also takes layer=N "
        f"(0 to {graph.layers - 1}), and nodes=NODE,NODE among {roles}."
    )


def _matching(suspects: list[Suspect], wanted: Mapping[str, str], layers: int) -> Iterator[Suspect]:
    roles, layer = set(wanted["nodes"].split(",")) if "nodes" in wanted else None, wanted.get("layer")
    if layer not in (None, *map(str, range(layers))):
        return
    for suspect in suspects:
        if family := suspect.family:
            usual = next((value for value in family.grid if value != family.correct), family.grid[0])
            value = _number(wanted[family.name]) if family.name in wanted else usual
            if not (0 < value < math.inf or (value == 0 and family.may_vanish)):
                continue
            suspect = suspect.at(value)
        if roles and not roles <= suspect.edits.keys():
            continue
        settings = {name: text for name, text in wanted.items() if name not in ("nodes", "layer")}
        if all(name in suspect.params and _spells(text, suspect.params[name]) for name, text in settings.items()):
            edits = {role: edit for role, edit in suspect.edits.items() if not roles or role in roles}
            yield replace(suspect, edits=edits, layers=None if layer is None else frozenset([int(layer)]))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _spells(text: str, value: Any) -> bool:
    return text == str(value) or _number(text) == value


def _settings(params: Mapping[str, Any]) -> str:
    return ";".join(f"{name}={value}" for name, value in params.items())


def _in_words(suspect: Suspect) -> str:
    settings = f":{_settings(suspect.params)}" if suspect.params else ""
    layers = "".join(f" of layer {layer}" for layer in suspect.layers or ())
    return f"{suspect.fault.id}{settings} at {', '.join(suspect.edits)}{layers}"
