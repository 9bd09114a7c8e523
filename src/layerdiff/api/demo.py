"""Check the bundled faulty engine on a real model."""

import sys
from collections.abc import Collection

from layerdiff.api.check import check
from layerdiff.demo_engine import FAULTS
from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths
from layerdiff.report.result import Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(*, mend: Collection[str] = (), report: ReportPaths = None, progress: Progress = silent) -> Result:
    """`mend` names the engine's faults to switch off."""
    return check(model=MODEL, command=engine_command(mend), report=report, progress=progress)


def engine_command(mend: Collection[str] = ()) -> list[str]:
    for name in mend:
        if name not in FAULTS:
            raise InputError(f"The demo engine has no fault {name!r}. Mend one of these: {', '.join(FAULTS)}.")
    return [sys.executable, "-m", "layerdiff.demo_engine", MODEL, *(f"--mend={name}" for name in mend)]


def found_the_faults(report: Report, mend: Collection[str] = ()) -> bool:
    """Whether the report names each fault that is switched on, and no other."""
    planted = sorted([kind] for name, kind in FAULTS.items() if name not in mend)
    named = sorted(
        sorted({cause.kind for cause in finding.causes if cause.status == "reproduced"}) for finding in report.findings
    )
    return named == planted and report.verdict != "inconclusive"
