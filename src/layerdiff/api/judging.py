"""The options that `check` and `probe` share."""

import os
from collections.abc import Iterable
from dataclasses import replace

from layerdiff.analysis.allowing import read_allowed
from layerdiff.analysis.record.baseline import with_baseline
from layerdiff.api.user_faults import load_fault_files
from layerdiff.errors import InputError
from layerdiff.finding import Provenance, Report
from layerdiff.numerics.formats import format_named
from layerdiff.report.files import ReportPaths, check_report_paths, read_report
from layerdiff.report.result import Result

Baseline = str | os.PathLike[str] | Report | None


class Judging:
    """Refuses bad options before any long work, and delivers the report after it."""

    def __init__(
        self,
        report: ReportPaths,
        allow: str | Iterable[str],
        baseline: Baseline,
        faults: Iterable[str | os.PathLike[str]],
        precision: str | None,
        budget: float | None,
    ) -> None:
        self.paths = check_report_paths(report)
        if precision is not None:
            format_named(precision)
        if budget is not None and not budget >= 0:
            raise InputError(f"--budget is {budget}. Give a number of seconds.")
        load_fault_files(faults)
        self.allowed = read_allowed(allow)
        self._earlier = baseline if baseline is None or isinstance(baseline, Report) else read_report(baseline)
        self._earlier_name = "the baseline" if baseline is self._earlier else str(baseline)

    def deliver(self, found: Report, provenance: Provenance) -> Result:
        if self._earlier is not None:
            found = with_baseline(found, self._earlier, self._earlier_name)
        result = Result.of(replace(found, provenance=provenance))
        result.save(self.paths)
        return result
