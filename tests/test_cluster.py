"""`--cluster`, on a Dask cluster of separate processes."""

import os
import signal
import socket
from dataclasses import replace

import numpy as np
import pytest
from distributed import Client, LocalCluster

import layerdiff
from engines.planted import FAULTS
from layerdiff.analysis import workers
from scoring import quantised, run_engine


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as started:
        yield started


def content(report):
    return replace(report, provenance=None)


def test_a_check_gives_the_same_report_though_a_worker_dies(cluster, tiny_model, tmp_path):
    folder = tiny_model("qwen2")
    np.savez(tmp_path / "trace.npz", **run_engine(folder, FAULTS["relu_in_layer_1"], rounding="float16_per_operation"))
    killed = []
    with Client(cluster, set_as_default=False) as client:
        # Stopped, it takes tasks and finishes none, so it is sure to hold some when it is killed.
        victim = next(iter(client.run(os.getpid).values()))
        os.kill(victim, signal.SIGSTOP)

        def kill_midway(stage, share):
            if stage == "Replaying" and not killed:
                killed.append(share)
                os.kill(victim, signal.SIGKILL)

        spread = layerdiff.check(
            tmp_path / "trace.npz", folder, cluster=cluster.scheduler_address, progress=kill_midway
        )
    assert 0 < killed[0] < 1
    assert spread.verdict == "diverges"
    assert content(spread) == content(layerdiff.check(tmp_path / "trace.npz", folder))


def test_an_audit_gives_the_same_report(cluster, tiny_model, monkeypatch):
    folder = tiny_model("llama")
    file = quantised(folder, "Q4_0")
    monkeypatch.chdir(file.parent)  # the workers are elsewhere
    spread = layerdiff.audit(file.name, folder, cluster=cluster.scheduler_address)
    assert spread.verdict == "agrees"
    assert content(spread) == content(layerdiff.audit(file.name, folder))


def test_an_address_without_a_scheduler_is_refused(cli, tiny_model, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        outcome = cli("audit", tiny_model("llama"), "--original", tiny_model("llama"), "--cluster", address)
    assert outcome.status == 2
    assert f"No Dask scheduler answers at {address}" in outcome.err
