"""The kernels of the steps `Project` and `Normalise`."""

from typing import Any

import numpy as np

from layerdiff.engine.cpu.functions import NORM, activate_panel, add_panel, cap_panels, normalise
from layerdiff.engine.cpu.native import ROWS, call, floats_at, inner, row_at, structure
from layerdiff.engine.cpu.products import quantise
from layerdiff.engine.cpu.target import PANEL
from layerdiff.engine.cpu.team import job_at

MATRIX, matrix_at = structure(
    "product", "weights", "panel_bytes", "panels", "bias", "quantised", target=ROWS, cap=np.float32
)
PROJECTION, projection_at = structure(
    "columns",
    "matrices",
    "quantises",
    "gated",
    source=ROWS,
    norm=NORM,
    normal=ROWS,
    quantised=ROWS,
    stream=ROWS,
    scratch=ROWS,
    slope=np.float32,
    cubic=np.float32,
)
"""`normal` and `quantised` hold the prepared inputs, and `scratch` has a row for each thread."""
NORMALISATION, normalisation_at = structure(source=ROWS, norm=NORM, stream=ROWS, target=ROWS)

_MATRIX_BYTES = MATRIX.itemsize
_PANEL_BYTES = 4 * PANEL


@inner
def _prepare(step: Any, row: int, slot: int) -> None:
    source = row_at(step.source, row)
    if step.norm.size:
        normalise(step.norm, source, row_at(step.normal, slot))
        source = row_at(step.normal, slot)
    if step.quantises:
        quantise(source, row_at(step.quantised, slot), step.columns)


def prepare(arguments: int, job: int, thread: int, part: int, first: int, rows: int, is_first: int) -> None:
    """Norm and quantise the inputs of a call of several rows."""
    for row in range(first, first + rows):
        _prepare(projection_at(arguments), row, row)


@inner
def _multiply(step: Any, matrix: Any, panel: int, first: int, slot: int, rows: int, target: int, stride: int) -> None:
    inputs, row = step.source, first
    if matrix.quantised or step.norm.size:
        inputs, row = step.quantised if matrix.quantised else step.normal, slot
    weights = matrix.weights + panel * matrix.panel_bytes
    call(matrix.product, weights, step.columns, row_at(inputs, row), inputs.stride, target, stride, rows)
    for row in range(rows if matrix.bias else 0):
        add_panel(target + row * stride, matrix.bias + panel * _PANEL_BYTES)
    for row in range(rows if matrix.cap else 0):
        cap_panels(target + row * stride, PANEL, matrix.cap)


def project(arguments: int, job: int, thread: int, panel: int, first: int, rows: int, is_first: int) -> None:
    """One panel of outputs, counted through all the step's matrices."""
    step, slot = projection_at(arguments), first
    if job_at(job).rows == 1:
        # Each thread prepares a lone row for itself, which is quicker than waiting for another to.
        slot = thread
        if is_first:
            _prepare(step, first, slot)
    address = step.matrices
    while panel >= matrix_at(address).panels:
        panel, address = panel - matrix_at(address).panels, address + _MATRIX_BYTES
    matrix, scratch = matrix_at(address), row_at(step.scratch, thread)
    target, stride = row_at(matrix.target, first) + panel * _PANEL_BYTES, matrix.target.stride
    _multiply(step, matrix, panel, first, slot, rows, target, stride)
    if step.gated:
        _multiply(step, matrix_at(address + _MATRIX_BYTES), panel, first, slot, rows, scratch, _PANEL_BYTES)
    for row in range(rows if step.slope else 0):
        activate_panel(target + row * stride, step.gated * (scratch + row * _PANEL_BYTES), step.slope, step.cubic)
    for row in range(rows if step.stream.address else 0):
        add_panel(target + row * stride, row_at(step.stream, first + row) + panel * _PANEL_BYTES)


def normalise_rows(arguments: int, job: int, thread: int, part: int, first: int, rows: int, is_first: int) -> None:
    step = normalisation_at(arguments)
    for row in range(first, first + rows):
        normalise(step.norm, row_at(step.source, row), row_at(step.target, row))
        target, stream = floats_at(row_at(step.target, row)), floats_at(row_at(step.stream, row))
        for index in range(step.norm.size if step.stream.address else 0):
            target[index] += stream[index]
