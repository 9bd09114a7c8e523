"""Ties the records of a trace to the nodes of a graph and the rows of a run: by name, and failing that by value."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import numpy as np

from layerdiff.analysis.matching.expert_lists import spread_unnamed
from layerdiff.analysis.matching.leftovers import Leftover
from layerdiff.analysis.matching.matcher import match
from layerdiff.analysis.matching.series import Stray
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.pieces import Misfit, observe
from layerdiff.analysis.recorded_run import name_inputs, recorded_run
from layerdiff.dialects import translate
from layerdiff.errors import InputError
from layerdiff.finding import Basis
from layerdiff.graph.names import layer_of
from layerdiff.graph.plan import Changes
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.precision import Precision
from layerdiff.trace.node_names import INPUT_NAMES, natural_key
from layerdiff.trace.renaming import FUSED
from layerdiff.trace.trace import Named, Record, Trace

_EXTRA_NAMES = ("token_probs", "next_token")


class NoTokens(InputError):
    """Neither the trace nor the user says which tokens ran."""


@dataclass(frozen=True)
class Source:
    """Where a node's values came from."""

    strays: list[Stray]
    basis: Basis
    layout: str = ""
    """In words, where it is not the usual one."""
    error: float | None = None
    """Relative, as matching measured it."""
    followed: bool = False
    """A later tensor was seen to follow from it."""
    spare_rows: bool = False
    """It has rows that are no token's."""


@dataclass
class Binding:
    run: Run
    observed: dict[str, Observation] = field(default_factory=dict)
    """By node, in order of execution."""
    sources: dict[str, Source] = field(default_factory=dict)
    extras: list[tuple[str, Record]] = field(default_factory=list)
    """Records with a known meaning that are not the values of a node."""
    left_out: dict[Stray, Leftover] = field(default_factory=dict)
    precision: Precision | None = None
    notes: list[str] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    """What the dialect knows this engine to do in another right way."""

    def without(self, nodes: Mapping[str, Leftover]) -> "Binding":
        left_out = {stray: why for name, why in nodes.items() for stray in self.sources[name].strays}
        return replace(self._dropping(nodes), left_out=self.left_out | left_out)

    def matched_again(self, nodes: Collection[str], model: Model) -> "Binding":
        """With the tensors of these nodes paired by value. Those that find no other place keep their names."""
        nodes = {*nodes, *(name for name, source in self.sources.items() if source.basis not in ("name", "given"))}
        strays = dict.fromkeys([*(stray for name in nodes for stray in self.sources[name].strays), *self.left_out])
        binding = replace(self._dropping(nodes), left_out={})
        _bind_by_value(binding, model, sorted(strays, key=lambda stray: stray.place))
        for name in nodes - binding.observed.keys():
            source = self.sources[name]
            if source.basis in ("name", "given") and all(stray in binding.left_out for stray in source.strays):
                binding.observed[name], binding.sources[name] = self.observed[name], source
                binding.left_out = {stray: why for stray, why in binding.left_out.items() if stray not in source.strays}
        return _in_order(binding, model)

    def _dropping(self, nodes: Collection[str]) -> "Binding":
        observed = {name: each for name, each in self.observed.items() if name not in nodes}
        return replace(self, observed=observed, sources={name: self.sources[name] for name in observed})


def read_run(trace: Trace, model: Model) -> Run | None:
    """The tokens and calls that the trace itself holds."""
    return recorded_run(trace, translate(trace, model).records)


def bind(trace: Trace, model: Model, fallback: Run | None = None) -> Binding:
    translation = translate(trace, model)
    records = translation.records if trace.calls or fallback else name_inputs(translation.records, model)
    run = recorded_run(trace, records) or fallback
    no_tokens = NoTokens(
        f"{trace.origin} does not say which tokens the engine ran. "
        "Store their ids under the name `tokens`, or pass --tokens or --prompt."
    )
    if run is None or not len(run):
        raise no_tokens
    knows_calls = trace.calls or run.calls.any() or any(name == "steps" for name, _ in records)
    if fallback is not None and not knows_calls and np.array_equal(fallback.tokens, run.tokens):
        run = fallback
    model.check_input(run)
    if len({record.sequence for _, record in records}) > 1:
        raise InputError(f"{trace.origin} holds several sequences. Record one sequence for each trace.")

    binding = Binding(run, precision=translation.precision, notes=list(translation.notes), changes=translation.changes)
    model = replace(model, graph=model.graph.edited(binding.changes))
    tensors: Named = []
    for name, record in records:
        beside_nodes = name in _EXTRA_NAMES or name.startswith("weights.")
        if record.label and not beside_nodes and name not in INPUT_NAMES:
            _refuse_unknown_node(name, record.label, model)
        if beside_nodes or "statistics" in record.attributes:
            binding.extras.append((name, record))
        elif name not in INPUT_NAMES:
            tensors.append((name, record))
    if not trace.ordered:
        tensors.sort(key=lambda each: natural_key(each[1].label or each[1].name))
    tensors = spread_unnamed(tensors, model.graph)
    beyond = [record for name, record in tensors if _is_past_last_layer(name, model)]
    strays = [_stray(name, record, place, model, bool(beyond)) for place, (name, record) in enumerate(tensors)]
    misfits = _bind_by_name(binding, model, strays)
    bound = {stray for source in binding.sources.values() for stray in source.strays}
    if len(bound) < len(strays):
        _bind_by_value(binding, model, [stray for stray in strays if stray not in bound])
    misfits = {stray: why for stray, why in misfits.items() if stray in binding.left_out}
    binding.left_out |= {stray: Leftover(why, "unknown") for stray, why in misfits.items()}
    # Ids that were only guessed may be the engine's output, so some tensor must follow from them.
    if records is not translation.records and not any(each.basis == "values" for each in binding.sources.values()):
        raise no_tokens
    _refuse_strangers(trace, model, binding, misfits, beyond)
    return _in_order(binding, model)


def _refuse_unknown_node(name: str, label: str, model: Model) -> None:
    for part in map(str.strip, name.split(FUSED)):
        if part not in model.graph:
            nearest = "".join(f" Did you mean {each}?" for each in get_close_matches(part, model.graph.order, 1))
            raise InputError(f"--names maps {label!r} to {part!r}, which is no node of {model.name}.{nearest}")


def _is_past_last_layer(name: str, model: Model) -> bool:
    layer = name.split(".")[1] if name.startswith("layers.") else ""
    return layer.isdecimal() and (layer_of(name) or 0) >= model.graph.layers


def _stray(name: str, record: Record, place: int, model: Model, other_numbering: bool) -> Stray:
    """Where layers are not counted as we count them, their names say nothing."""
    claims = tuple(part.strip() for part in name.split(FUSED))
    known = all(part in model.graph for part in claims)
    if not known or (other_numbering and not record.label and name.startswith("layers.")):
        return Stray(record, place)
    return Stray(record, place, claims, firm=bool(record.label))


def _bind_by_name(binding: Binding, model: Model, strays: Sequence[Stray]) -> dict[Stray, str]:
    """Returns those whose shapes are not the usual ones for their names, with the reason."""
    by_node = defaultdict(list)
    for stray in strays:
        if len(stray.claims) == 1:
            by_node[stray.claims[0]].append(stray)
    misfits: dict[Stray, str] = {}
    for name, named in by_node.items():
        try:
            binding.observed[name] = observe(model, model.graph[name], [each.record for each in named], binding.run)
            binding.sources[name] = Source(named, "given" if named[0].firm else "name")
        except Misfit as misfit:
            misfits |= dict.fromkeys(named, str(misfit))
    return misfits


def _bind_by_value(binding: Binding, model: Model, strays: Sequence[Stray]) -> None:
    held = {name: (each, binding.sources[name].strays[0].place) for name, each in binding.observed.items()}
    matching = match(model, binding.run, strays, held)
    for name, pair in matching.pairs.items():
        views = sorted(pair.views, key=lambda view: view.rows[0])
        own = [stray for view in views for stray in view.series]
        records = [record for view in views for record in view.records()]
        basis: Basis = "given" if own[0].firm else "name" if name in own[0].claims else pair.basis
        binding.observed[name] = observe(model, model.graph[name], records, binding.run)
        layout, followed = views[0].layout, name in matching.followed
        binding.sources[name] = Source(own, basis, layout.describe(), pair.error, followed, layout.has_spare_rows)
    binding.left_out |= matching.left


def _in_order(binding: Binding, model: Model) -> Binding:
    names = sorted(binding.observed, key=model.graph.order.__getitem__)
    return replace(binding, observed={name: binding.observed[name] for name in names})


def _refuse_strangers(
    trace: Trace, model: Model, binding: Binding, misfits: Mapping[Stray, str], beyond: Sequence[Record]
) -> None:
    reasons = {stray.record.name: why for stray, why in misfits.items()}
    if len(reasons) > len(binding.observed):
        name, why = next(iter(reasons.items()))
        raise InputError(
            f"{trace.origin} does not fit {model.name} on {len(binding.run)} tokens ({name}: {why}). "
            "Pass the model and the tokens that the engine ran."
        )
    left_out = list(dict.fromkeys(stray.record.name for stray in binding.left_out))
    if 2 * len({record.name for record in beyond}.intersection(left_out)) > len({record.name for record in beyond}):
        raise InputError(
            f"{trace.origin} has {beyond[0].name}, but the layers of {model.name} are 0 to {model.graph.layers - 1}. "
            "Pass the model that the engine ran."
        )
    suspects = any(why.standing == "suspect" for why in binding.left_out.values())
    if left_out and not binding.observed and not binding.extras and not suspects:
        raise InputError(
            f"No tensor of {trace.origin} has the name or the values of a node of {model.name} (it has "
            f"{', '.join(left_out[:4])}). Pass the model and the tokens that the engine ran, or use node names such as "
            "embed, layers.0.out and logits."
        )
