"""Puts a graph together from two short runs of a model, and tests each of its pieces on the second."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers

from layerdiff.errors import InputError
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.operations import Embed, Linear, Norm
from layerdiff.graph.run import Run
from layerdiff.models.traced import Checkpoint, Feeding, Part, Place, Traced
from layerdiff.models.traced.attention import Attention, find_attention, plain_nodes
from layerdiff.models.traced.cutting import Cutter
from layerdiff.models.traced.gguf_weights import Placement
from layerdiff.models.traced.isolating import find_stand_ins, own_code_for
from layerdiff.models.traced.loading import cause_of, quietly, run_calls
from layerdiff.models.traced.naming import name_steps
from layerdiff.models.traced.network import Network, has_boundaries
from layerdiff.models.traced.parameters import Shelf
from layerdiff.models.traced.recognising import SAME, Recogniser, worst_row
from layerdiff.models.traced.steps import Step, in_order, readers_of
from layerdiff.models.traced.tape import record
from layerdiff.numerics.formats import Array

_LENGTHS = (13, 7)  # primes, so that no other size is in their ratio
_CAUSAL = 0.02  # float32 errors grow with depth, but seeing later tokens changes far more


def trace(checkpoint: Checkpoint, loaded: Any, placement: Placement, reason: str) -> Traced:
    """`loaded` is the model as transformers loaded it, and `placement` says where to read its parameters."""
    shelf = Shelf(placement.store, placement.weights, placement.doubts)
    vocabulary = loaded.get_input_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(min(8, vocabulary // 2), min(vocabulary, 1000), _LENGTHS[0])
    try:
        with quietly():
            network = Network(loaded, shelf)
            tapes = record(network, tokens.tolist()), record(network, tokens[: _LENGTHS[1]].tolist())
    except InputError:
        raise
    except Exception as error:  # whatever the model's code raises
        raise InputError(
            f"transformers could not run {checkpoint.name} on the CPU in float32 ({cause_of(error)}). "
            "Upgrade transformers, or compare two traces with `layerdiff diff`."
        ) from error
    cutter = Cutter(network, tapes, _LENGTHS)
    steps = cutter.cut()
    embed, logits = _name_ends(cutter, checkpoint)

    steps = in_order(logits, steps)
    recogniser = Recogniser(shelf, Run.from_calls([tokens.tolist()]), readers_of(steps))
    attentions = {}
    for step in steps:
        if step is embed:
            recogniser.as_embedding(step)
        if step.operation is None:
            recogniser.recognise(step)
        if found := find_attention(step, cutter.step_at, recogniser, tapes[0].buffers):
            attentions[step] = found
    steps = in_order(logits, steps)
    name_steps(steps, cutter.layers, attentions)

    make = partial(own_code_for, checkpoint, cutter, find_stand_ins(tapes, _LENGTHS), tokens[: _LENGTHS[1]])
    graph = Graph(
        Node(step.name, step.operation or make(step), tuple(each.name for each in step.inputs), step.width, step.heads)
        for step in steps
    )
    config = loaded.config.get_text_config().to_dict()
    windows = sorted({size for key, size in config.items() if "window" in key and type(size) is int and size > 0})
    code = "the model's own code in " * type(loaded).__module__.startswith("transformers_modules")
    return Traced(
        checkpoint,
        shelf.store,
        cache(partial(_graph_for, graph, list(attentions.values()), network, windows)),
        _places(cutter, set(steps)),
        _longest_input(config),
        cache(partial(_feeding, network, tokens, logits.values)),
        reason,
        f"{code}transformers {transformers.__version__}",
        config,
        list(_gaps(steps, placement.doubts)),
        dict(_file_rows(steps, cutter.steps, placement)),
        placement.originals,
        placement.missing,
    )


def _gaps(steps: Sequence[Step], doubts: Mapping[str, float]) -> Iterator[str]:
    if any("topk" in step.flow.operations for step in steps):
        yield (
            "Small faults at tokens for which the model's choice of experts or keys is a near tie, from that choice "
            "to the next captured tensor: either choice is accepted."
        )
    if doubts:
        yield (
            f"Faults below {max(doubts.values()):.2%} at {len(doubts)} matrices, such as {next(iter(doubts))}. "
            "They were not found in the file, so the original's were used."
        )


def _file_rows(
    steps: Sequence[Step], unsplit: Sequence[Step], placement: Placement
) -> Iterator[tuple[str, tuple[str, Array]]]:
    columns = {part: each for step in unsplit for part, each in step.parts}
    for step in steps:
        operation = step.operation
        if isinstance(operation, Embed) and operation.scale == 1 and not operation.position_table:
            yield step.name, (operation.table.name, np.arange(step.width))
        if not isinstance(operation, Linear | Norm):
            continue
        for path in step.flow.parameters & placement.found.keys():
            found, outputs = placement.found[path], columns.get(step, slice(None))
            if placement.weights[path].name == operation.weight.name and len(set(found.which[outputs])) == 1:
                yield step.name, (found.tensors[found.which[outputs][0]][0], found.rows[outputs])


def _name_ends(cutter: Cutter, checkpoint: Checkpoint) -> tuple[Step, Step]:
    """Give each layer's output its role, and return the embedding and the logits."""
    at = {(site.call, site.side): step for site, step in cutter.step_at.items()}
    embed = at.get((cutter.layers[0], "input")) if cutter.layers else None
    logits = at.get(((("", 0),), "output"))
    if embed is None or logits is None:
        raise checkpoint.refusal("it has no list of layers with a row of values for each token")
    if not np.isfinite(logits.values).all():
        raise InputError(f"{checkpoint.name} gives NaN or infinity in transformers. Check the model's files.")
    if worst_row(logits.sites[-1].second_values, logits.values[: _LENGTHS[1]]) > _CAUSAL:
        raise checkpoint.refusal("its logits for a token depend on the tokens after it")
    embed.role, logits.role = "embed", "logits"
    for layer, call in enumerate(cutter.layers):
        if (step := at.get((call, "output"))) and step.layer == layer:
            step.role = "out"
    return embed, logits


def _places(cutter: Cutter, kept: set[Step]) -> dict[str, list[Place | None]]:
    places: dict[str, list[Place | None]] = {}
    for path, module in cutter.network.modules.items():
        if path:
            count = cutter.turns[path] if has_boundaries(path, module) else 0
            places |= {label: [None] * count for label in (path, f"{path}.input")}
    # A value that the model takes out again unchanged would look like a logger's reused buffer.
    firsts = set({step.values.tobytes(): step for step in reversed(cutter.steps)}.values())
    for site, step in cutter.step_at.items():
        if site.path and step in firsts and all(part in kept for part, _ in step.pieces):
            parts: tuple[Part, ...] = tuple((part.name, columns) for part, columns in step.pieces)
            places[site.label][site.turn] = Place(site.layout, parts)
    return places


def _graph_for(graph: Graph, attentions: list[Attention], network: Network, windows: list[int], length: int) -> Graph:
    if not length:
        return graph
    # A fault in attention is tried in all layers at once, so only layers of one size are opened.
    sizes = {each: [(source.width, source.heads) for source in each.sources] for each in attentions if each.scores}
    usual = max(sizes.values(), key=list(sizes.values()).count, default=None)
    nodes = {
        each.step.name: plain_nodes(each, graph, network.shelf.store, max(length, _LENGTHS[0]), windows)
        for each, size in sizes.items()
        if size == usual
    }
    return Graph(each for node in graph for each in nodes.get(node.name, [node]))


def _longest_input(config: Mapping[str, Any]) -> int | None:
    """Past some length these kinds of RoPE change with each call, and a replay takes all the tokens at once."""

    def limits(settings: Any) -> Iterator[Any]:
        if isinstance(settings, dict):
            if settings.get("rope_type") == "longrope":
                yield settings.get("original_max_position_embeddings") or config.get("max_position_embeddings")
            elif settings.get("rope_type") == "dynamic":
                yield config.get("max_position_embeddings")
            for each in settings.values():
                yield from limits(each)

    return min(filter(None, limits(config.get("rope_parameters"))), default=None)


def _feeding(network: Network, tokens: Array, logits: Array) -> Feeding:
    def continues(size: int, explicit: bool) -> bool:
        stop = _LENGTHS[1] + 2 * size
        calls = [part.tolist() for part in np.split(tokens[:stop], [_LENGTHS[1], stop - size])]
        try:
            with network.lock, torch.no_grad(), quietly():
                *_, last = run_calls(network.module, calls, explicit=explicit)
        except Exception:  # whatever the model's code raises
            return False
        return worst_row(last.numpy(), logits[stop - size : stop]) < 10 * SAME

    explicit = next((each for each in (False, True) if continues(1, each)), None)
    return Feeding(False, False) if explicit is None else Feeding(True, continues(3, explicit), explicit)
