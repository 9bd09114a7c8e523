"""What the shapes and the order of a trace say by themselves, before any value is looked at."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.analysis.matching.views import View
from layerdiff.graph.node import Graph, Node


@dataclass(frozen=True)
class Outline:
    stream: Node
    """The output of the last layer."""
    spare: int | None
    """Where each layer has one tensor as wide as that, the number of further ones: the embedding, the final norm."""
    ends_with_output: bool
    """The last tensor is as wide as the model's output: a first sign that the trace is in order."""
    layers: dict[int, range]
    """Where the shapes repeat once for each layer, the layers that the tensor at each place can belong to."""

    def allows(self, view: View, node: Node) -> bool:
        return node.layer is None or view.place not in self.layers or node.layer in self.layers[view.place]


def outline_of(views: Sequence[View], graph: Graph) -> Outline:
    nodes = list(graph)
    stream = next((node for node in reversed(nodes) if node.layer is not None), nodes[0])
    plain = [view for view in views if not view.layout.placement.oddness]
    spare = len({view.place for view in plain if view.fills(stream) and not view.layout.oddness}) - graph.layers
    last = max((view.place for view in views), default=0)
    in_order = any(view.place == last and view.fills(nodes[-1]) and not view.layout.fused for view in plain)
    shapes = {view.place: view.series[0].record.shape for view in sorted(plain, key=lambda view: view.place)}
    return Outline(stream, spare if -1 <= spare <= 2 else None, in_order, _layers(shapes, graph.layers))


def _layers(shapes: dict[int, tuple[int, ...]], count: int) -> dict[int, range]:
    """The first layer starts after some tensors that belong to none, and each such start that fits is possible."""
    sizes, period = list(shapes.values()), len(shapes) // max(count, 1)
    for size in range(period, max(period - 3, 1), -1) if count > 2 else ():
        starts = [
            start
            for start in range(len(sizes) - count * size + 1)
            if sizes[start : start + (count - 1) * size] == sizes[start + size : start + count * size]
        ]
        if starts and len(set(sizes[starts[0] : starts[0] + size])) > 1:
            turns = list(enumerate(shapes))[starts[0] : starts[-1] + count * size]
            return {place: range((at - starts[-1]) // size, (at - starts[0]) // size + 1) for at, place in turns}
    return {}
