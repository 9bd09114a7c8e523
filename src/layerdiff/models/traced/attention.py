"""Looks inside a step that attends. Where it is plain attention, our own operations take its place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerdiff.graph.attention import Cache, Mix, Scores, Softmax, by_head, by_row
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.plan import Fixed
from layerdiff.graph.rope import Rope
from layerdiff.graph.run import Run
from layerdiff.models.traced.recognising import SAME, Recogniser, worst_row
from layerdiff.models.traced.steps import COPIES, PRODUCTS, Core, Site, Step
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Store

_PLAIN = (
    COPIES
    | PRODUCTS
    | {"add", "sub", "mul", "div", "neg", "stack", "softmax", "tanh", "where", "masked_fill", "repeat"}
)
_DEFAULT_BASE = 10_000.0
_COMPARED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Attention:
    """What the first run shows of a step that attends."""

    step: Step
    sources: tuple[Step, Step, Step]
    """Those of the queries, the keys and the values."""
    scores: Scores | None = None
    """None unless it looks like plain attention."""
    rope: Rope | None = None


def find_attention(
    step: Step, step_at: Mapping[Site, Step], recogniser: Recogniser, buffers: Mapping[int, Array]
) -> Attention | None:
    """None unless its queries, keys and values each come from one step. A fused projection is split into three."""
    if len(step.flow.cores) != 1:
        return None
    (core,) = step.flow.cores
    origins = [{step_at[site] for site in flow.sites} for flow in core.flows]
    if any(len(each) != 1 for each in origins):
        return None
    sources = [each.pop() for each in origins]
    blocks = [_blocks(operand, source) for operand, source in zip(core.operands, sources, strict=True)]
    if not all(blocks):
        return None
    size, distinct = core.operands[0].shape[-1], [list(dict.fromkeys(each)) for each in blocks]
    if len(set(sources)) == 1:
        columns = [(np.array(each)[:, None] * size + np.arange(size)).reshape(-1) for each in distinct]
        sources = recogniser.split(sources[0], columns) or sources
    sizes = [len(each) * operand.shape[-1] for each, operand in zip(distinct, core.operands, strict=True)]
    if len(set(sources)) < 3 or sizes != [source.width for source in sources]:
        return None
    for source, each in zip(sources, distinct, strict=True):
        source.heads = len(each)
    step.heads = len(blocks[0]) * (step.width == len(blocks[0]) * core.operands[2].shape[-1])
    found = Attention(step, (sources[0], sources[1], sources[2]))
    if step.flow.parameters or not step.flow.operations <= _PLAIN or set(step.inputs) != set(sources):
        return found
    head_map = tuple(map(distinct[1].index, blocks[1]))
    keys = by_row(core.operands[1][None, [head_map.index(head) for head in range(sources[1].heads)]])[0]
    tables = [buffers[each] for each in core.flows[1].buffers]
    for rope in _ropes(sources[1].values, keys, size, tables):
        if rope is None or recogniser.error(rope, [sources[1].values], keys) < SAME:
            return replace(found, scores=_scores(core, found, head_map, rope), rope=rope)
    return found


def _blocks(operand: Array, source: Step) -> list[int]:
    """For each head, which block of the source's columns it is. RoPE leaves the first token as it is."""
    heads, size = operand[:, 0], operand.shape[-1]
    if source.width % size:
        return []
    blocks = source.values[0].reshape(-1, size)
    cosines = (heads @ blocks.T) / (np.outer(*(np.linalg.norm(each, axis=1) for each in (heads, blocks))) + 1e-30)
    return list(cosines.argmax(axis=1).tolist()) if cosines.max(axis=1).min() > 0.95 else []


def _factor(values: Array, scaled: Array) -> float:
    """The factor that fits best, to the digits that float32 holds."""
    values = values.astype(np.float64)
    return float(f"{np.vdot(values, scaled) / (np.vdot(values, values) + 1e-300):.7g}")


def _ropes(keys: Array, turned: Array, size: int, tables: Sequence[Array]) -> Iterator[Rope | None]:
    if worst_row(keys * _factor(keys, turned), turned) < SAME:
        yield None
    before, after = (each.reshape(len(each), -1, size) for each in (keys, turned))
    magnitude = _factor(before[0, :, :2], after[0, :, :2])
    changed = int(np.flatnonzero((before != after).any(axis=(0, 1))).max(initial=0)) // 2 * 2 + 2
    # Some models keep finished tables of cosines, and no frequencies.
    for frequencies in (*tables, _DEFAULT_BASE ** -(np.arange(0, changed, 2) / changed)):
        rotated = 2 * len(frequencies)
        if 2 < rotated <= size and frequencies[:2].all():
            base = float(f"{(float(frequencies[0]) / float(frequencies[1])) ** (rotated / 2):.4g}")
            rope = Rope(size, base, "halves", rotated, magnitude=magnitude)
            with np.errstate(divide="ignore"):
                divisors = rope.frequencies / frequencies
            uniform = np.allclose(divisors, divisors[0], rtol=1e-6)
            rope = replace(rope, divisors=(float(f"{divisors[0]:.6g}"),) if uniform else tuple(divisors.tolist()))
            yield from (rope, replace(rope, pairing="adjacent"))


def _scores(core: Core, found: Attention, head_map: tuple[int, ...], rope: Rope | None) -> Scores:
    """The scale and the cap, from the first token's score for itself and its like: RoPE does not change those."""
    assert core.scores is not None
    queries, keys, _ = (by_head(each.values[None], each.heads)[0] for each in found.sources)
    size = queries.shape[-1]
    gains = np.where(np.arange(size) < rope.rotated, rope.magnitude**2, 1) if rope else 1
    products, scores = (queries * keys[list(head_map)] * gains).sum(axis=-1), core.scores.diagonal(axis1=1, axis2=2)
    caps = (
        [each for each in found.step.flow.constants if 1 < each < 1e4] if "tanh" in found.step.flow.operations else []
    )
    cap = max(caps, default=None)
    scale = _factor(products, cap * np.arctanh(np.clip(scores / cap, -1 + 1e-7, 1 - 1e-7)) if cap else scores)
    return Scores(size, head_map, size**-0.5 if abs(scale * size**0.5 - 1) < 1e-5 else scale, cap)


def plain_nodes(found: Attention, graph: Graph, store: Store, length: int, windows: Sequence[int]) -> list[Node]:
    """Our own nodes for the step, if on `length` tokens they compute what the model's code does. Else its own node.

    A short probe cannot show that: windows, chunks and rules for long inputs all begin at some position.
    """
    own, scores = graph[found.step.name], found.scores
    if scores is None or own.role != "attn" or own.width != found.sources[0].width:
        return [own]
    sources, generator = [graph[each.name] for each in found.sources], np.random.default_rng(0)
    run = Run.from_calls([[0] * length])
    # Scores of about 1 give every key some weight.
    size = np.float32((abs(scores.scale) * scores.head_size**0.5 + 1e-30) ** -0.5)
    pins = {
        each.name: Fixed(run.positions, generator.standard_normal((length, each.width), np.float32) * size)
        for each in sources
    }

    def result(nodes: list[Node]) -> Array:
        evaluator = Evaluator(Graph([*sources, *nodes]), store, run, pins)
        ((_, values),) = evaluator.values({own.name: run.positions[-_COMPARED_ROWS:]})
        rows: Array = values[0]
        return rows

    needed = result([own])
    for window in (None, *(each for each in windows if each < length)):
        nodes = _nodes(own, sources, found.rope, scores, window)
        if worst_row(result(nodes), needed) < SAME + 1e-6 * length:  # float32 angles
            return nodes
    return [own]


def _nodes(own: Node, sources: list[Node], rope: Rope | None, scores: Scores, window: int | None) -> list[Node]:
    prefix, heads = f"layers.{own.layer}.", len(scores.head_map)
    queries, keys, values = sources
    nodes = []
    if rope:
        queries, keys = nodes = [
            replace(each, name=prefix + role, operation=rope, inputs=(each.name,))
            for role, each in (("q_rope", queries), ("k_rope", keys))
        ]
    caches = [
        replace(each, name=prefix + role, operation=Cache(), inputs=(each.name,))
        for role, each in (("k_cache", keys), ("v_cache", values))
    ]
    return [
        *nodes,
        *caches,
        Node(prefix + "scores", scores, (queries.name, caches[0].name), 0, heads),
        Node(prefix + "probs", Softmax(heads, window), (prefix + "scores",), 0, heads),
        Node(own.name, Mix(scores.head_size, scores.head_map), (prefix + "probs", caches[1].name), own.width, heads),
    ]
