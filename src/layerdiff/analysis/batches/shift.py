"""RoPE depends only on the distance between tokens, so a sequence's positions may all be shifted by its padding."""

from dataclasses import replace

from layerdiff.analysis.conventions import fits_better, other_rope_layout
from layerdiff.analysis.replay import Replay
from layerdiff.graph.batch import BatchedRun
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.rope import Rope

SHIFTED = (
    "RoPE's positions count from the start of the batch's row, not of the sequence. "
    "Queries and keys are shifted alike, which gives the same scores."
)


def follow_shift(replay: Replay, notes: list[str]) -> Replay:
    """The replay with the engine's own first position, if its rotated queries and keys show one."""
    run = replay.run
    if not isinstance(run, BatchedRun):
        return replay
    firsts = (
        next((name for name in replay.observed if replay.graph[name].role in roles), None)
        for roles in (("q_rope",), ("k_rope", "k_cache"))
    )
    witnesses = [name for name in firsts if name]
    starts = [run.slots[0], *([] if run.lane.positions is None else [run.lane.positions[run.slots[0]]])]
    for start in {int(each) for each in starts if each} if witnesses else ():
        for laid_out in (replay, replay.edited(other_rope_layout(replay.graph))):
            if (changes := _shifted(laid_out.graph, start)) and fits_better(laid_out, changes, witnesses):
                notes.append(SHIFTED)
                return replay.edited(_shifted(replay.graph, start))
    return replay


def _shifted(graph: Graph, start: int) -> dict[str, Node]:
    return {
        node.name: replace(node, operation=replace(node.operation, positions=lambda run: run.positions + start))
        for node in graph
        if isinstance(node.operation, Rope)
    }
