"""The `parity` fixture. Pytest loads this in every project, so it imports nothing of layerdiff until it is used."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from layerdiff.report.result import Result
    from layerdiff.testing import Recording

_LONGEST_NAME = 100


@dataclass
class Parity:
    """`layerdiff.testing`, with reports that are named after the test."""

    stem: Path
    always: bool
    """Whether a check that agrees leaves its reports too."""
    _checks: int = field(default=0, init=False)

    def assert_agrees(self, *arguments: Any, **options: Any) -> "Result":
        __tracebackhide__ = True
        from layerdiff import testing

        return testing.assert_agrees(*arguments, **self._reports() | options)

    def recording(self, *arguments: Any, **options: Any) -> AbstractContextManager["Recording"]:
        from layerdiff import testing

        return testing.recording(*arguments, **self._reports() | options)

    def _reports(self) -> dict[str, Any]:
        from layerdiff.testing import FORMATS

        self._checks += 1
        stem = f"{self.stem}-{self._checks}" if self._checks > 1 else self.stem
        return {"report" if self.always else "report_on_failure": [f"{stem}{suffix}" for suffix in FORMATS]}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("layerdiff").addoption(
        "--layerdiff-reports", metavar="DIR", help="Save the reports of every parity check here, passing or not."
    )


@pytest.fixture
def parity(request: pytest.FixtureRequest, tmp_path: Path) -> Parity:
    """Checks an engine against its model, with `parity.recording(model)` or `parity.assert_agrees(trace, model)`."""
    folder = request.config.getoption("layerdiff_reports")
    if folder is None:
        return Parity(tmp_path / "layerdiff", always=False)
    # Two tests may differ only in characters that a file's name cannot hold.
    name = re.sub(r"[^\w-]+", "-", request.node.name, flags=re.ASCII).strip("-")[:_LONGEST_NAME]
    digest = sha256(request.node.nodeid.encode(errors="replace")).hexdigest()[:6]
    return Parity(request.config.invocation_params.dir / Path(folder).expanduser() / f"{name}-{digest}", always=True)
