"""The kernels of the step `Attend`.

Both caches are laid out as panels, so that the product of a matrix with rows also gives the scores and the mix. For
each KV head, keys are `[panels of positions, head size, PANEL]` and values `[panels of the head, positions, PANEL]`.
"""

from typing import Any

import numpy as np

from layerdiff.engine.cpu.functions import NORM, cap_panels, normalise, weigh
from layerdiff.engine.cpu.native import ROWS, call, floats_at, inner, row_at, structure
from layerdiff.engine.cpu.products import FLOAT_TILES
from layerdiff.engine.cpu.target import HAS_HALF, PANEL
from layerdiff.engine.cpu.team import job_at
from layerdiff.engine.cpu.vectors import F16, F32, Code, Value, emitted

HEADS, _ = structure("pairs", "adjacent", "short_length", "long_rows", source=ROWS, norm=NORM, table=ROWS)
"""`table` has cosines and then sines for each position. Calls that end past `short_length` read `long_rows` on."""
ATTENTION, attention_at = structure(
    "head_size",
    "group",
    "heads_per_part",
    "window",
    "product",
    "item_bytes",
    "positions",
    queries=HEADS,
    keys=HEADS,
    values=ROWS,
    key_cache=ROWS,
    value_cache=ROWS,
    target=ROWS,
    heads=ROWS,
    scores=ROWS,
    scale=np.float32,
    cap=np.float32,
)
"""The caches have a row for each KV head. `heads` and `scores` are scratch, `TILE + 1` rows for each thread.

`cap` is that of the scores before their scale.
"""

TILE = FLOAT_TILES[0]


@emitted
def _store(code: Code, source: Value, target: Value, item_bytes: Value) -> None:
    """Copy one float, as float16 if `item_bytes` is 2."""
    value = source.pointer().load(F32)
    with code.when(item_bytes > 2):
        target.pointer().store(value)
    if HAS_HALF:
        with code.when(item_bytes < 4):
            target.pointer().store(value.convert("fptrunc", F16))


@inner
def _prepare_head(heads: Any, size: int, head: int, row: int, job: Any, target: int, spare: int) -> None:
    position = job.position + row + (heads.long_rows if job.position + job.rows > heads.short_length else 0)
    source = row_at(heads.source, row) + head * size * 4
    if heads.norm.size:
        normalise(heads.norm, source, spare)
        source = spare
    values, result, table = floats_at(source), floats_at(target), floats_at(row_at(heads.table, position))
    pairs = heads.pairs
    for pair in range(pairs if heads.adjacent else 0):
        first, second, cosine, sine = values[2 * pair], values[2 * pair + 1], table[pair], table[pairs + pair]
        result[2 * pair], result[2 * pair + 1] = first * cosine - second * sine, second * cosine + first * sine
    for pair in range(0 if heads.adjacent else pairs):
        first, second, cosine, sine = values[pair], values[pairs + pair], table[pair], table[pairs + pair]
        result[pair], result[pairs + pair] = first * cosine - second * sine, second * cosine + first * sine
    for index in range(2 * pairs, size):
        result[index] = values[index]


def append(arguments: int, job: int, thread: int, head: int, first: int, rows: int, is_first: int) -> None:
    """Write one KV head of these rows to the caches."""
    step = attention_at(arguments)
    size, item, positions = step.head_size, step.item_bytes, step.positions
    key = row_at(step.heads, thread * (TILE + 1))
    for row in range(first, first + rows):
        position = job_at(job).position + row
        _prepare_head(step.keys, size, head, row, job_at(job), key, key + step.heads.stride)
        value = row_at(step.values, row) + head * size * 4
        key_slot = row_at(step.key_cache, head) + (position // PANEL * size * PANEL + position % PANEL) * item
        value_slot = row_at(step.value_cache, head) + position * PANEL * item
        for index in range(size):
            _store(key + index * 4, key_slot + index * PANEL * item, item)
            _store(value + index * 4, value_slot + (index // PANEL * positions * PANEL + index % PANEL) * item, item)


def attend(arguments: int, job: int, thread: int, part: int, first: int, rows: int, is_first: int) -> None:
    """Some query heads that share a KV head, for these rows. Each tile of such queries reads the caches once."""
    step, start = attention_at(arguments), job_at(job).position
    size, item, per_row = step.head_size, step.item_bytes, step.heads_per_part
    kv_head = part * per_row // step.group
    keys, values = row_at(step.key_cache, kv_head), row_at(step.value_cache, kv_head)
    heads, head_stride = row_at(step.heads, thread * (TILE + 1)), step.heads.stride
    scores, score_stride = row_at(step.scores, thread * (TILE + 1)), step.scores.stride
    spare, totals = heads + TILE * head_stride, floats_at(scores + TILE * score_stride)
    for tile in range(first * per_row, (first + rows) * per_row, TILE):
        count = min(TILE, (first + rows) * per_row - tile)
        low = max(start + tile // per_row + 1 - step.window, 0) // PANEL * PANEL
        length = start + (tile + count - 1) // per_row + 1 - low
        for query in range(count):
            row, head = (tile + query) // per_row, part * per_row + (tile + query) % per_row
            _prepare_head(step.queries, size, head, row, job_at(job), heads + query * head_stride, spare)
        for key in range(0, length, PANEL):
            panel = keys + (low + key) * size * item
            call(step.product, panel, size, heads, head_stride, scores + key * 4, score_stride, count)
        for query in range(count):
            if step.cap:
                cap_panels(scores + query * score_stride, length, step.cap)
            last = start + (tile + query) // per_row - low
            totals[query] = weigh(scores + query * score_stride, length, last + 1 - step.window, last, step.scale)
        for column in range(0, size, PANEL):
            panel = values + (column * step.positions + low * PANEL) * item
            call(step.product, panel, length, scores, score_stride, heads + column * 4, head_stride, count)
        for query in range(count):
            row, head = (tile + query) // per_row, part * per_row + (tile + query) % per_row
            mixed, result = (
                floats_at(heads + query * head_stride),
                floats_at(row_at(step.target, row) + head * size * 4),
            )
            total = totals[query]
            for index in range(size):
                result[index] = mixed[index] / total
