"""Says what made a report, so that it still means something a week later."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from layerdiff.finding import Provenance

_SECRET = r"(?i:[-_](?:key|token|secret|password))"
_GIT_STATUS = ("status", "--porcelain=v2", "--branch", "--untracked-files=no", "--ignore-submodules=dirty")


def stamp(
    model_fingerprint: str | None = None, engine_commit: str | None = None, note: str | None = None
) -> Provenance:
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return Provenance(time, shlex.join([name, *_without_secrets(sys.argv[1:])]), model_fingerprint, engine_commit, note)


def _without_secrets(words: Sequence[str]) -> Iterator[str]:
    """Reports get published, and an engine's command may hold `--api-key KEY` or `HF_TOKEN=KEY`."""
    for before, word in pairwise(["", *words]):
        is_value = before.startswith("-") and re.search(f"{_SECRET}$", before) and not word.startswith("-")
        yield "***" if is_value else re.sub(rf"({_SECRET}=)\S+", r"\1***", word)


def git_commit(folder: Path) -> str | None:
    """The commit that is checked out around `folder`, if git knows of one."""
    try:
        # Without its locks, git can neither disturb nor fail a command that the user is running.
        command = ["git", "--no-optional-locks", "-C", str(folder), *_GIT_STATUS]
        lines = subprocess.run(command, capture_output=True, check=True, timeout=5).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next((line.split()[2].decode() for line in lines if line.startswith(b"# branch.oid")), "(initial)")
    dirty = any(not line.startswith(b"#") for line in lines)
    return None if commit == "(initial)" else commit + "-dirty" * dirty
