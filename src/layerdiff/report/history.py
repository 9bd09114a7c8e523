"""The record of an investigation, and its two renderings."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from layerdiff.finding import Change, Provenance, Report
from layerdiff.report.explanation import describe_change, headline, progress_made
from layerdiff.report.markdown import bulleted, escaped, labelled
from layerdiff.report.terminal import Entry, laid_out

_SHORT_HASH = 10


@dataclass(frozen=True)
class Step:
    name: str
    report: Report
    changes: list[Change]
    """Since the steps before."""

    @property
    def provenance(self) -> Provenance:
        return self.report.provenance or Provenance()


@dataclass(frozen=True)
class Cleared:
    suspicion: str
    run: int
    """Counted from 1."""
    evidence: str


@dataclass(frozen=True, repr=False)
class History:
    steps: list[Step]
    ruled_out: list[Cleared]
    untested: list[str]

    def to_text(self, width: int | None = None) -> str:
        blocks = [
            [Entry(f"{number}. ", heading), *(Entry(f"   {label:<12}", text) for label, text in lines)]
            for number, heading, lines in self._timeline()
        ]
        blocks += [[Entry(title), *(Entry(" - ", line) for line in lines)] for title, lines in self._lists()]
        return laid_out(blocks, width)

    def to_markdown(self) -> str:
        blocks = ["# layerdiff: history"]
        for number, heading, lines in self._timeline():
            blocks += [f"## {number}. {escaped(heading)}", labelled(lines)]
        for title, items in self._lists():
            blocks += [f"## {title}", bulleted(items)]
        return "\n\n".join(blocks) + "\n"

    def __repr__(self) -> str:
        return self.to_text()

    def _timeline(self) -> Iterator[tuple[int, str, list[tuple[str, str]]]]:
        before = Provenance()
        for number, step in enumerate(self.steps, 1):
            now = step.provenance
            commit, dash, state = (now.engine_commit or "").partition("-")
            heading = (
                step.name,
                _local_time(now.time),
                commit and f"commit {commit[:_SHORT_HASH]}{dash}{state}",
                now.note,
            )
            model = f"{step.report.model} ({now.model_fingerprint})"
            lines = [
                ("command", now.command if number == 1 else ""),
                ("model", model if now.model_fingerprint not in (None, before.model_fingerprint) else ""),
                (step.report.verdict, headline(step.report)),
                ("change", progress_made(step.changes) if number > 1 else ""),
                *((each.state if number > 1 else "found", describe_change(each)) for each in step.changes),
            ]
            yield number, " · ".join(filter(None, heading)), [line for line in lines if line[1]]
            before = now

    def _lists(self) -> Iterator[tuple[str, list[str]]]:
        cleared = [f"{each.suspicion}. Run {each.run}: {each.evidence}." for each in self.ruled_out]
        return ((title, lines) for title, lines in (("Ruled out", cleared), ("Not tested yet", self.untested)) if lines)


def read_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        return None


def _local_time(text: str) -> str:
    time = read_time(text)
    return f"{time:%Y-%m-%d %H:%M %Z}" if time else ""
