"""The fault catalogue as text."""

from collections.abc import Sequence
from difflib import get_close_matches

from layerdiff.errors import InputError
from layerdiff.faults.described import Description
from layerdiff.report.text import counted, printable


def describe_faults(faults: Sequence[Description], name: str | None = None) -> str:
    """One line for each fault or, in full, those whose id or kind is `name`."""
    if name is None:
        width = max(len(fault.id) for fault in faults)
        lines = [printable(f"{fault.id:<{width}}  {fault.explanation}") for fault in faults]
        return "\n".join([*lines, "", f"{counted(len(faults), 'fault')}. `layerdiff faults ID` explains one."])
    chosen = [fault for fault in faults if name in (fault.id, fault.kind)]
    if not chosen:
        near = get_close_matches(name, {each for fault in faults for each in (fault.id, fault.kind)})
        hint = f"Did you mean {' or '.join(near)}? " if near else ""
        raise InputError(f"No fault has the id or kind {name!r}. {hint}`layerdiff faults` lists them all.")
    return "\n\n".join(
        f"{printable(fault.id)}\n"
        f"   does    {printable(fault.explanation)}\n"
        f"   needs   {printable(fault.needs)}\n"
        f"   fix     {printable(fault.fix)}"
        for fault in chosen
    )
