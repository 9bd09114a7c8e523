"""Times whole processes."""

import os
import resource
import subprocess
import sys
import tempfile
import time

LAYERDIFF = [sys.executable, "-m", "layerdiff"]


def measure(command, statuses=(0,), memory_cap=None):
    """Seconds and peak megabytes. The caller should stay small, since a child's peak starts at its parent's size."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (memory_cap, memory_cap))

    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, preexec_fn=memory_cap and limit)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in statuses:
            log.seek(0)
            sys.exit(f"A run ended with status {process.returncode}:\n{log.read().decode()}")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
