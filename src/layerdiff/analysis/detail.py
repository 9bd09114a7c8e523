"""Takes each node's error apart for the HTML page. It costs about two more sweeps, so a plain check leaves it out."""

from collections.abc import Iterator

import numpy as np

from layerdiff.analysis.check import Examination
from layerdiff.analysis.judge import Yardstick, row_scale, whitened
from layerdiff.analysis.observation import Observation
from layerdiff.analysis.replay import QUICK_SAMPLES, Replay
from layerdiff.finding import Detail, NodeDetail, Profile
from layerdiff.graph.evaluate import Evaluator
from layerdiff.models.model import Model
from layerdiff.models.tokenizer import find_tokenizer
from layerdiff.numerics.formats import Array
from layerdiff.progress import Progress, silent

_POINTS = 100_000  # for one kind of plot, over all nodes: this keeps the page of a deep model under 5 MB
_FEWEST_POINTS, _MOST_POINTS = 16, 128
_MOST_VALUES = 64  # more would blur into a band


def measure_detail(examination: Examination, model: Model, progress: Progress = silent) -> Detail:
    reference, imitation = examination.reference, examination.imitation
    # The report of a batch, or of ranks that disagree, has more nodes and rows than this one replay.
    shown = [node for node in examination.report.nodes if node.name in reference.observed]
    wanted = {node.name: reference.observed[node.name].sample(node.first_bad_position) for node in shown}
    failing = {node.name: wanted[node.name] for node in shown if node.status == "diverges"}
    explained = set(imitation.affected(node.name for node in imitation.graph if node is not reference.graph[node.name]))
    points = int(np.clip(_POINTS // max(len(wanted), 1), _FEWEST_POINTS, _MOST_POINTS))
    # All three sweeps go in order of execution, so only one node's values are held at a time.
    right = reference.yardsticks(failing, QUICK_SAMPLES)
    sweeps = zip(imitation.yardsticks(wanted, QUICK_SAMPLES), _unpinned(reference, wanted), strict=True)
    nodes: dict[str, NodeDetail] = {}
    for (name, imitated), unpinned in sweeps:
        progress("Measuring the detail for the page", len(nodes) / len(wanted))
        yardstick = next(right)[1] if name in failing else imitated
        cause = imitated if name in failing and name in explained else None
        with np.errstate(all="ignore"):
            nodes[name] = _node_detail(reference.observed[name], wanted[name], yardstick, cause, unpinned, points)
    return Detail(nodes, _token_texts(model, examination.report.tokens))


def _token_texts(model: Model, tokens: list[int]) -> list[str]:
    """A token that holds only a part of a character has no text of its own, so its id stands in."""
    tokenizer = find_tokenizer(model.files)
    texts = [tokenizer.decode([token], skip_special_tokens=False) if tokenizer else "" for token in tokens]
    return [
        f"“{text}”" if text and "\ufffd" not in text else f"token {token}"
        for text, token in zip(texts, tokens, strict=True)
    ]


def _unpinned(replay: Replay, wanted: dict[str, Array]) -> Iterator[Array]:
    for name, lanes in Evaluator(replay.graph, replay.store, replay.run).values(wanted):
        yield lanes[0, :, : replay.observed[name].columns]


def _node_detail(
    observation: Observation, rows: Array, reference: Yardstick, cause: Yardstick | None, unpinned: Array, points: int
) -> NodeDetail:
    values, node = observation.select(rows), observation.node
    judged = observation.judged(rows)
    counted = np.ones(values.shape, bool) if judged is None else judged
    squares = [np.square(whitened(values, each.expected, each.spread)) * counted for each in (reference, cause) if each]
    head_size = (node.width or observation.columns) // node.heads if node.heads else observation.columns
    heads, channels = np.divmod(np.arange(observation.columns), head_size)
    column_sums, column_counts = [each.sum(axis=0) for each in squares], counted.sum(axis=0)

    def by_columns(groups: Array) -> Profile:
        return _profile([np.bincount(groups, each) for each in column_sums], np.bincount(groups, column_counts), points)

    row_sums = [each.sum(axis=1) for each in squares]
    by_position = _profile(row_sums, counted.sum(axis=1), points)
    row = int(row_sums[0].argmax())
    width = min(points, _MOST_VALUES)
    first = max(min(int(squares[0][row].argmax()) - width // 2, observation.columns - width), 0)

    def window(table: Array) -> list[float]:
        part = np.s_[row, first : first + width]
        shown: list[float] = np.where(counted[part], table[part], np.nan).tolist()
        return shown

    distance = np.where(counted, values - unpinned, 0) / row_scale(np.where(counted, unpinned, 0))
    return NodeDetail(
        positions=rows[:: by_position.step].tolist(),
        by_position=by_position,
        by_head=by_columns(heads) if heads[-1] else None,
        by_channel=by_columns(channels),
        channel_word="channel" if node.width else "key",
        unpinned_error=float(np.sqrt(np.vecdot(distance, distance).mean())),
        position=int(rows[row]),
        first_column=first,
        engine=window(values),
        reference=window(reference.expected),
        cause=window(cause.expected) if cause else None,
    )


def _profile(sums: list[Array], counts: Array, points: int) -> Profile:
    """From sums of squares, of the engine and perhaps the cause. A bin keeps its worst, so that no spike is lost."""
    step = -(-len(counts) // points)
    starts = np.arange(0, len(counts), step)
    return Profile(step, *(np.maximum.reduceat(np.sqrt(each / counts.clip(1)), starts).tolist() for each in sums))
