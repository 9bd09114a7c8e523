"""The pairing as a TOML file, for the user to edit and pass back with `--names`."""

import tomlkit

from layerdiff.finding import Report
from layerdiff.report.text import printable

_HEADER = (
    "The node that each tensor holds. Edit it, and pass it back with --names.",
    'Nodes in one fused tensor are joined by "+", a list gives the nodes of a label that comes several times in a',
    'call, and "" leaves a tensor out. Tensors that are not listed are paired by name or by value.',
)


def to_toml(report: Report) -> str:
    document = tomlkit.document()
    for line in _HEADER:
        document.add(tomlkit.comment(line))
    document.add(tomlkit.nl())
    unsure = {each.label for each in report.pairing if each.basis == "resemblance"}
    for label, nodes in report.names.items():
        value = tomlkit.item(nodes[0]) if len(nodes) == 1 else tomlkit.item(nodes).multiline(True)
        document.add(label, value.comment("by resemblance only") if label in unsure else value)
    # As comments, since a tensor that the user leaves out raises no doubt.
    left = {each.label: each for each in report.pairing if not each.node and each.label not in report.names}
    for label, each in left.items():
        line = tomlkit.dumps({label: each.guess}).strip()
        document.add(tomlkit.comment(printable(f"{line}  # left out, because {each.reason}")))
    return tomlkit.dumps(document)
