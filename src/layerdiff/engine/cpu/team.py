"""Runs a list of stages on several threads, without returning to Python between them.

A stage is a kernel and a number of independent units of work. Each thread takes its own share from the front and
then others' shares from the back. Threads wait for units and not for each other, so one that the system has set
aside holds up nothing but the unit in its hands.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from layerdiff.engine.cpu.native import Memory, call, inner, integers_at, kernel, structure
from layerdiff.engine.cpu.target import LINE, X86
from layerdiff.engine.cpu.vectors import I64, Code, Value, emitted, emitted_with
from layerdiff.numerics.formats import Array

STAGE, stage_at = structure("kernel", "arguments", "parts", "rows_per_unit", "fewest_rows")
"""It has `parts` units for each `rows_per_unit` rows, and none for fewer than `fewest_rows`.

Its kernel takes `(arguments, job, thread, part, first row, rows, whether this is the thread's first unit)`.
"""
JOB, job_at = structure(
    "first_stage", "stop_stage", "position", "first_row", "rows", "stages", "threads", "counters", "state", "give_way"
)
"""`position` is that of row 0. `state` counts the workers inside the job, and above them its openings and closings."""

_STAGE_BYTES = STAGE.itemsize
_TURN = 1 << 32
_SPINS = 2000  # about 40 microseconds, before a waiting thread starts to offer its core
_PATIENCE = _SPINS + 4000  # a few milliseconds, before an idle worker sleeps


@emitted_with(types.int64)
def _add(code: Code, address: Value, amount: Value) -> Value:
    return address.new(code.builder.atomic_rmw("add", address.pointer().to(I64), amount.raw, "acq_rel"))


@emitted_with(types.int64)
def _read(code: Code, address: Value) -> Value:
    return address.new(code.builder.load_atomic(address.pointer().to(I64), "acquire", 8))


@emitted
def _pause(code: Code) -> None:
    if X86:
        code.call("llvm.x86.sse2.pause")


@inner
def _wait(job: Any, spins: int) -> int:
    if spins < _SPINS:
        _pause()
    else:
        call(job.give_way)
    return spins + 1


@inner
def _take_share(address: int, stage: Any, done: int, units: int, thread: int, owner: int, earlier: int) -> int:
    """Run units of `owner`'s share until none is left, and count them. `earlier` counts those of other shares."""
    job = job_at(address)
    low, high = units * owner // job.threads, units * (owner + 1) // job.threads
    cursor, count = done + (owner + 1) * LINE, 0
    # Looking is cheaper than taking, which wrests the cursor's cache line from its owner.
    taken = 0 if owner == thread else _read(cursor)
    while taken % _TURN + taken // _TURN < high - low:
        taken = _add(cursor, 1 if owner == thread else _TURN)
        front, back = taken % _TURN, taken // _TURN
        if front + back < high - low:
            unit = low + front if owner == thread else high - 1 - back
            part, row = unit % stage.parts, unit // stage.parts * stage.rows_per_unit
            rows = min(stage.rows_per_unit, job.rows - row)
            call(stage.kernel, stage.arguments, address, thread, part, job.first_row + row, rows, not earlier + count)
            count += 1
    if count:
        _add(done, count)
    return count


@inner
def _run_stages(address: int, thread: int) -> None:
    job = job_at(address)
    for index in range(job.first_stage, job.stop_stage):
        stage = stage_at(job.stages + index * _STAGE_BYTES)
        if job.rows < stage.fewest_rows:
            continue
        units = stage.parts * ((job.rows + stage.rows_per_unit - 1) // stage.rows_per_unit)
        done = job.counters + index * (job.threads + 1) * LINE
        distance = mine = spins = 0
        while not distance or _read(done) < units:
            if distance < job.threads:
                mine += _take_share(address, stage, done, units, thread, (thread + distance) % job.threads, mine)
                distance += 1
            else:
                spins = _wait(job, spins)


def _open(address: int) -> None:
    job = job_at(address)
    for line in range(job.first_stage * (job.threads + 1), job.stop_stage * (job.threads + 1)):
        integers_at(job.counters + line * LINE)[0] = 0
    _add(job.state, _TURN)


def _lead(address: int) -> None:
    _run_stages(address, 0)
    job, spins = job_at(address), 0
    _add(job.state, _TURN)
    while _read(job.state) % _TURN:
        spins = _wait(job, spins)


def _follow(address: int, thread: int) -> None:
    """Help with each job that opens, until none has for a while."""
    job, last_turn, spins = job_at(address), 0, 0
    while spins < _PATIENCE:
        turn = _read(job.state) // _TURN
        if turn % 2 and turn != last_turn:
            last_turn, spins = _add(job.state, 1) // _TURN, 0
            if last_turn % 2:
                _run_stages(address, thread)
            _add(job.state, -1)
        spins = _wait(job, spins)


class Team:
    """The calling thread, and workers that end with this object."""

    def __init__(self, stages: Sequence[Array], threads: int, memory: Memory) -> None:
        give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        job = memory.zeros((), JOB)
        job["stages"], job["threads"] = memory.place(stages, STAGE), threads
        job["counters"] = memory.zeros((len(stages), threads + 1, LINE), np.uint8).ctypes.data
        job["state"], job["give_way"] = memory.place(0, np.int64), ctypes.cast(give_way, ctypes.c_void_p).value
        self._request, self._address = job.reshape(1).view(np.int64)[:5], job.ctypes.data
        self._open, self._lead = kernel(_open).ctypes, kernel(_lead).ctypes
        self._workers = [_Worker(self._address, thread, memory) for thread in range(1, threads)]
        weakref.finalize(self, _dismiss, self._workers)

    def run(self, stages: range, position: int, first_row: int, rows: int) -> None:
        self._request[:] = stages.start, stages.stop, position, first_row, rows
        self._open(self._address)
        try:
            for worker in self._workers:
                worker.wake()
        finally:  # an interrupt must not leave the job open
            self._lead(self._address)


class _Worker(threading.Thread):
    def __init__(self, address: int, thread: int, memory: Memory) -> None:
        super().__init__(name=f"layerdiff-engine-{thread}", daemon=True)
        self._follow, self._arguments, self._memory = kernel(_follow).ctypes, (address, thread), memory
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self.dismissed = False
        self.start()

    def wake(self) -> None:
        if self._asleep.locked():
            self._asleep.release()

    def run(self) -> None:
        while not self.dismissed and self._asleep.acquire() and not self.dismissed:
            self._follow(*self._arguments)


def _dismiss(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.dismissed = True
        worker.wake()
    for worker in workers:
        if worker is not threading.current_thread():  # the garbage collector runs on any thread
            worker.join()
