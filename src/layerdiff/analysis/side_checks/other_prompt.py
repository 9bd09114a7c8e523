"""Recognises a trace of other tokens than those it is checked on, by looking its embeddings up in the table."""

import numpy as np

from layerdiff.analysis.binding import Binding
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.graph.evaluate import Evaluator
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight

_FIRST_ROWS = 8
_FEWEST_COLUMNS = 8
_SAME, _OTHER = 0.02, 0.2


def check_prompt(binding: Binding, model: Model, result: SideResult) -> None:
    embed, run = binding.observed["embed"], binding.run
    if embed.columns < _FEWEST_COLUMNS or "table" not in embed.node.operation.weights():
        return

    def differences(rows: Array) -> tuple[Array, Array]:
        """The rows that are far from their tokens' embeddings, and by what."""
        ((_, exact),) = Evaluator(model.graph, model.store, run).values({"embed": rows}, columns=embed.columns)
        difference = embed.select(rows) - exact[0]
        far = np.linalg.norm(difference, axis=1) > _OTHER * np.linalg.norm(exact[0], axis=1)
        return rows[far], difference[far]

    with np.errstate(all="ignore"):
        if not len(differences(embed.rows[:: max(len(embed.rows) // _FIRST_ROWS, 1)])[0]):
            return
        rows, difference = differences(embed.rows)
        table = model.graph["embed"].operation.weights()["table"]
        given = run.tokens[rows]
        # By the difference, any position embedding drops out.
        found = _look_up(table.rows(model.store, given)[:, : embed.columns] + difference, table, model)
    if found is None and embed.columns < embed.node.width and len(rows) == len(embed.rows):
        result.notes.append("No row of embed is in this model's table. Make sure that --model is the engine's.")
    if found is None or not _unrelated(found, given, run.tokens, len(embed.rows)):
        return
    tokens = run.tokens.copy()
    tokens[rows] = found
    result.add_capture_fault(
        "other_prompt",
        f"The trace is of another prompt: at position {rows[0]} it embeds id {found[0]}, not {given[0]}",
        f"Record it again on this input, or check it on the ids that it shows: {','.join(map(str, tokens))}",
        ["embed"],
        f"{len(rows)} of {len(embed.rows)} rows are exactly other rows of the embedding table",
    )
    result.distrusted.update(binding.observed)


def _look_up(values: Array, table: Weight, model: Model) -> Array | None:
    """The ids whose rows start with `values` `[rows, columns]`. None unless there is one for each."""
    best, ids, start = np.full(len(values), np.inf), np.zeros(len(values), int), 0
    for block in table.blocks(model.store, table.shape[0]):
        block = block[:, : values.shape[1]]
        distances = np.vecdot(block, block) - 2 * values @ block.T
        ids = np.where(distances.min(axis=1) < best, start + distances.argmin(axis=1), ids)
        best, start = np.fmin(best, distances.min(axis=1)), start + len(block)
    left = table.rows(model.store, ids)[:, : values.shape[1]] - values
    return ids if (np.linalg.norm(left, axis=1) < _SAME * np.linalg.norm(values, axis=1)).all() else None


def _unrelated(found: Array, given: Array, tokens: Array, captured: int) -> bool:
    """An engine's own mistakes give ids that follow from the right ones: stale, truncated, offset or multiplied."""
    if len(found) == captured < 3:  # too few for a line through them to mean anything
        larger, smaller = np.maximum(found, given), np.minimum(found, given)
        plain = (larger - smaller < 3) | (smaller == 0) | (np.gcd(found, given) == np.maximum(smaller, 2))
        return not (plain | np.isin(found, tokens) | ((found - given) % 128 == 0)).all()
    if len(set(found.tolist())) < 3 or np.isin(found, tokens).mean() > 0.8 or not ((found - given) % 128).any():
        return False
    line = np.column_stack([given, np.ones(len(given))])
    return bool(np.abs(line @ np.linalg.lstsq(line, found)[0] - found).max() > 1)
