"""Ways in which an engine's values differ from the graph's while its results stay right."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.analysis.causes.investigation import Solved
from layerdiff.analysis.causes.suspect import changes_of
from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.replay import Replay
from layerdiff.faults.edits import chain, change, reweigh
from layerdiff.faults.varieties import OddSoftmax
from layerdiff.graph.attention import Scores
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.plan import Changes
from layerdiff.graph.rope import Rope, halves_to_adjacent
from layerdiff.weights.store import Weight

QUERY_ROLES = ("q", "q_norm", "q_rope")
KEY_ROLES = ("k", "k_norm", "k_rope", "k_cache")
_CONSTANTS = ("scale.constant", "scale.attention_factor", "norm.divisor")
CAP_IN_SOFTMAX = "The scores were captured before their soft cap, which is applied after them."
OTHER_LAYOUT = (
    "Q and K are both laid out for the other RoPE pairing than in the model file, which gives the same scores."
)


def other_rope_layout(graph: Graph) -> dict[str, Node]:
    """The changes that reorder Q and K alike, for the other pairing; there are none without RoPE."""
    rope = next((node.operation for node in graph if node.role == "q_rope"), None)
    if not isinstance(rope, Rope):
        return {}

    def reorder(weight: Weight) -> Weight:
        order = halves_to_adjacent(weight.shape[0], rope.head_size, rope.rotated)
        return replace(weight, order=tuple((order if rope.pairing == "halves" else np.argsort(order)).tolist()))

    edits = dict.fromkeys(("q", "k", "q_norm", "k_norm"), chain(reweigh("weight", reorder), reweigh("bias", reorder)))
    edits |= dict.fromkeys(("q_rope", "k_rope"), change(pairing="adjacent" if rope.pairing == "halves" else "halves"))
    return {node.name: edits[node.role](node) or node for node in graph if node.role in edits}


def layout_witnesses(replay: Replay, failing: Collection[str]) -> list[str]:
    """The first captured queries and keys, if all of them fail as they would in the other layout."""
    firsts = (
        next((name for name in replay.observed if replay.graph[name].role in roles), None)
        for roles in (QUERY_ROLES, KEY_ROLES)
    )
    names = [name for name in firsts if name]
    return names if all(name in failing for name in names) else []


def fits_better(replay: Replay, changes: Changes, names: list[str]) -> bool:
    wanted = {name: replay.observed[name].rows[:1] for name in names}  # RoPE's faults are smallest on the first row
    for name, values in replay.evaluator.variants(wanted, [{}, changes]):
        observed = replay.observed[name].select(wanted[name])
        plain, other = np.linalg.norm(values[:, 0, : observed.shape[1]] - observed[0], axis=1)
        if not other < 0.6 * plain:
            return False
    return True


def caps_in_softmax(replay: Replay, results: Mapping[str, Comparison]) -> Changes:
    """The changes that move the soft cap from the scores into the softmax, if the trace shows it there."""
    graph, changes = replay.graph, dict[str, Node]()
    for node in graph:
        if isinstance(node.operation, Scores) and node.operation.cap and (softmax := graph.sibling(node, "probs")):
            changes[node.name] = change(cap=None)(node) or node
            changes[softmax.name] = change(OddSoftmax, cap=node.operation.cap)(softmax) or softmax
    for name in changes:
        if graph[name].role == "scores" and name in results and results[name].fails:
            # An engine that has no cap at all has the same scores, and only what comes after them tells.
            later = replay.frontier([f"layers.{graph[name].layer}.probs"])[:1]
            moved = replay.edited(changes).judge([name, *later])
            better = later and all(moved[each].error < results[each].error / 2 for each in (name, *later))
            return changes if better else {}
    return {}


def folded_scales(solved: list[Solved], model: Replay) -> list[Solved]:
    """Constants on Q, K and the scores that cancel, though they are not the usual ones or a fault lies beside them."""
    roles = {*QUERY_ROLES, *KEY_ROLES, "scores"}
    scales = [each for each in solved if each.suspect.fault.id in _CONSTANTS and each.suspect.edits.keys() <= roles]
    scales += [each for each in solved if each.suspect.fault.id == "scale.in_module"]
    if len(scales) < 2:
        return []
    layers = [{model.graph[name].layer for name in each.changed} for each in scales]
    if any(each != layers[0] for each in layers):
        return []
    first = f"layers.{min(layer or 0 for layer in layers[0])}"
    target = f"{first}.scores" if f"{first}.scores" in model.graph else f"{first}.attn"
    if target not in model.graph:
        return []
    variants = [{}, changes_of([each.suspect for each in scales], model.graph, model.graph.nodes)]
    evaluator = Evaluator(model.graph, model.store, model.run)
    ((_, (plain, scaled)),) = evaluator.variants({target: model.run.positions[-1:]}, variants)
    close = partial(np.isclose, rtol=max(4 * model.precision.working.spread, 1e-4), atol=0)
    return scales if close(np.linalg.norm(scaled), np.linalg.norm(plain)) else []
