"""The per-node table of a report."""

from collections.abc import Collection, Mapping

from layerdiff.analysis.judge import Comparison
from layerdiff.analysis.observation import Observation
from layerdiff.finding import NodeResult


def node_table(
    observed: Mapping[str, Observation], results: Mapping[str, Comparison], unjudged: Collection[str]
) -> list[NodeResult]:
    return [_row(observed[name], results[name], name in unjudged) for name in observed if name in results]


def _row(observation: Observation, result: Comparison, unjudged: bool) -> NodeResult:
    node = observation.node
    row = NodeResult(
        name=node.name,
        engine_name=observation.label,
        status="unjudged" if unjudged or not result.judged else "diverges" if result.fails else "agrees",
        format=observation.format.name,
        rows=len(observation.rows),
        columns=observation.columns,
        error=result.error,
        noise=result.noise,
        excess=result.excess,
        l2=result.l2,
        linf=result.linf,
        min=result.minimum,
        max=result.maximum,
        mean=result.mean,
    )
    if row.status == "diverges":
        row.first_bad_position = int(observation.rows[result.bad_rows.argmax()])
        row.first_bad_channel = int(result.bad_channels.argmax())
        if node.heads:
            head_size = (node.width or observation.columns) // node.heads
            row.first_bad_head, row.first_bad_channel = divmod(row.first_bad_channel, head_size)
    return row
