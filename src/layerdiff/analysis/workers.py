"""Runs independent tasks in threads here, or on a Dask cluster. Results do not depend on which."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from layerdiff.errors import InputError

Result = TypeVar("Result")

_THREADS = 2  # half of the work holds the interpreter's lock, so more would only wait for it
_CONNECT_SECONDS = 10
_LARGE_BLOCK = 30 << 20  # bytes; glibc learns from none above 32 MiB


def run_tasks(
    tasks: Sequence[Callable[[], Result]], cluster: str | None, done: Callable[[float], None]
) -> list[Result]:
    """The tasks' results, in their order. `done` is called with the finished share."""
    results: dict[int, Result] = {}
    running: dict[Future[Result], int] = {}
    with _on_cluster(cluster) if cluster else _in_threads() as (executor, workers):
        while len(results) < len(tasks):
            # A task that is sent to a cluster carries its part of the trace, so only a few are sent ahead.
            for index in range(len(results) + len(running), min(len(results) + 2 * workers, len(tasks))):
                running[executor.submit(tasks[index])] = index
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)] = future.result()
            done(len(results) / len(tasks))
    return [results[index] for index in range(len(tasks))]


def check_cluster(cluster: str | None) -> None:
    """Refuse, before any long work, a cluster that cannot take it."""
    if cluster is not None:
        with _on_cluster(cluster):
            pass


@contextmanager
def _in_threads() -> Iterator[tuple[Executor, int]]:
    # glibc gives freed memory back to the system at once, unless it has seen a larger block freed. Faulting it in
    # again takes longer than the arithmetic on it.
    np.empty(_LARGE_BLOCK, np.uint8)
    # Much of the work is elementwise, and BLAS's own threads would idle through that.
    blas = ThreadpoolController().select(user_api="blas")
    cores = max((each["num_threads"] for each in blas.info()), default=_THREADS)
    workers = min(_THREADS, cores)
    pool = ThreadPoolExecutor(workers)
    with blas.limit(limits=cores // workers):
        try:
            yield pool, workers
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _on_cluster(address: str) -> Iterator[tuple[Executor, int]]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("--cluster needs Dask. Install it with: pip install 'layerdiff[cluster]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None
    with client:
        workers = sum(client.nthreads().values())
        if not workers:
            raise InputError(f"The cluster at {address} has no workers. Start some with: dask worker {address}")
        try:
            yield client.get_executor(pure=False), workers
        except FileNotFoundError as error:
            raise InputError(
                f"A worker of {address} cannot find {error.filename}. Put the model at that path on every worker."
            ) from None
        except KilledWorker:
            raise InputError(
                f"One task ended several workers of {address}, most likely for lack of memory. Give them more."
            ) from None
