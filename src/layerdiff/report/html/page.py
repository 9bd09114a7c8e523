"""Fills the page's template. All but the plots is plain HTML, so the page opens at once and reads without scripts."""

import base64
import gzip
import json
import re
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from layerdiff.finding import Report
from layerdiff.report import explanation
from layerdiff.report.html.node_map import SHADES, lay_out
from layerdiff.report.html.plots import plot_data
from layerdiff.report.pairing import PAIRING_COLUMNS, pairing_rows
from layerdiff.report.text import printable
from layerdiff.report.trace_tables import trace_tables


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["unbroken"] = _unbroken
    data = plot_data(report)
    plotted = bool(data["depth"])
    return environment.get_template("page.html").render(
        report=report,
        verdict=explanation.shown_verdict(report),
        words=explanation,
        map=lay_out(report),
        shades=SHADES,
        node_indices={node.name: index for index, node in enumerate(report.nodes)},
        tables=trace_tables(report),
        pairing=[PAIRING_COLUMNS, *pairing_rows(report)],
        style=_own("page.css"),
        script=_own("page.js"),
        data=plotted and _packed(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        library=plotted and _packed((files("plotly") / "package_data" / "plotly.min.js").read_bytes()),
    )


def _unbroken(text: str) -> Markup:
    """A browser would break 1e-7 at its hyphen."""
    return Markup(re.sub(r"\de-\d+", r'<span class="figure">\g<0></span>', str(escape(printable(text)))))


def _own(name: str) -> Markup:
    return Markup((files(__package__) / name).read_text(encoding="utf-8"))


def _packed(content: bytes) -> Markup:
    """Plotly alone is nearly 5 MB unpacked. Base 64 also leaves nothing that HTML could take for markup."""
    return Markup(base64.b64encode(gzip.compress(content, compresslevel=6, mtime=0)).decode())
