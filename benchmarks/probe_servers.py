"""Probes healthy servers again and again, times that, and probes misconfigured ones.

    python benchmarks/probe_servers.py --llama-server PREFIX/bin/llama-server --runs 20 F16.gguf Q4_K_M.gguf

Exits 1 on a false alarm, or on a fault that is not named. The target for a healthy probe is twice the time that the
server spends answering, plus one `check` of a full trace of the same file.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import layerdiff
from layerdiff.servers.connection import Connection

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.plain_server import running

MISTAKES = {
    "rope_frequency.base": ["--rope-freq-base", "10000"],
    "tokens.template": ["--no-jinja", "--chat-template", "llama3"],
    "tokens.bos_unwanted": ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"],
}


def timed_probe(url: str, file: Path) -> tuple[layerdiff.Report, float, float]:
    """The report, the seconds that it took, and those of them in which a request was open."""
    spans, send = [], Connection._send

    def timed_send(*arguments):
        start = time.perf_counter()
        try:
            return send(*arguments)
        finally:
            spans.append((start, time.perf_counter()))

    Connection._send, start = timed_send, time.perf_counter()
    try:
        report = layerdiff.probe(url, file, timeout=600)
    finally:
        Connection._send = send
    seconds, waiting, reached = time.perf_counter() - start, 0.0, 0.0
    for begin, end in sorted(spans):
        waiting, reached = waiting + max(end - max(begin, reached), 0), max(end, reached)
    print(f"  {report.verdict} in {seconds:.1f} s, {waiting:.1f} s of them waiting", file=sys.stderr, flush=True)
    return report, seconds, waiting


def check_seconds(file: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        layerdiff.capture("builtin", file, Path(folder) / "trace")
        start = time.perf_counter()
        layerdiff.check(Path(folder) / "trace", file)
        return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-server", help="the program; without it, only `layerdiff serve` is probed")
    parser.add_argument("--no-built-in", action="store_true", help="leave `layerdiff serve` out")
    parser.add_argument("--no-mistakes", action="store_true", help="probe healthy servers only")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--threads", default="2")
    options = parser.parse_args()
    servers = {} if options.no_built_in else {"layerdiff serve": [sys.executable, "-m", "layerdiff", "serve"]}
    if options.llama_server:
        servers["llama-server"] = [options.llama_server, "--ctx-size", "2048"]
    wrong = 0
    for file in options.files:
        checking = check_seconds(file) if options.runs else 0
        common = ["--model", file, "--threads", options.threads]
        for name, command in servers.items() if options.runs else ():
            with running([*command, *common]) as url:
                reports, seconds, waiting = zip(*(timed_probe(url, file) for _ in range(options.runs)), strict=True)
            failed = [each for each in reports if each.verdict != "agrees"]
            wrong += len(failed)
            took, waited = statistics.median(seconds), statistics.median(waiting)
            print(
                f"{name}, {file.name}: {len(reports) - len(failed)} of {len(reports)} agree",
                f"  probe {took:.1f} s, server {waited:.1f} s, check {checking:.1f} s",
                f"  target {2 * waited + checking:.1f} s",
                *failed,
                sep="\n",
                flush=True,
            )
        for fault, flags in MISTAKES.items() if options.llama_server and not options.no_mistakes else ():
            with running([*servers["llama-server"], *common, *flags]) as url:
                report, took, _ = timed_probe(url, file)
            found = [(cause.id, cause.status) for finding in report.findings for cause in finding.causes]
            wrong += found != [(fault, "reproduced")] or len(report.findings) != 1
            print(f"llama-server {' '.join(flags)}, {file.name}: {found or report.verdict} in {took:.0f} s", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
