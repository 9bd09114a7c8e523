"""What an audit cannot read off a traced graph: it holds for one length, and parts of it are the model's own code."""

from collections.abc import Iterator

from layerdiff.analysis.audit.pairing import are_alike
from layerdiff.models.architectures import find_architecture
from layerdiff.models.config import is_inert
from layerdiff.models.model import Model
from layerdiff.report.text import shortened


def differing_settings(converted: Model, original: Model) -> str:
    """In words, the settings that are known to differ, whether or not they change the maths."""
    if converted.traced and original.traced:
        found, needed = converted.traced.settings, original.traced.settings
        keys = [key for key in needed | found if not is_inert(key) and found.get(key) != needed.get(key)]
        return shortened((f"{key} is {found.get(key)!r:.80}, not {needed.get(key)!r:.80}" for key in keys), 3)
    for model in (converted, original):
        if model.traced and find_architecture(model.files):
            return f"only for {model.name}, {model.traced.reason}"
    return ""


def unlike_roles(converted: Model, original: Model) -> list[str]:
    """Of the nodes whose weights and settings could not be paired."""
    return [node.role for node in (*original.graph, *converted.graph) if not are_alike(node.name, converted, original)]


def doubts(converted: Model, original: Model) -> Iterator[str]:
    """Why the two models are not known to be the same, though nothing was found."""
    if not (converted.traced or original.traced):
        return
    if settings := differing_settings(converted, original):
        yield f"Whether these settings change the maths: {settings}."
    if roles := unlike_roles(converted, original):
        yield f"The weights and settings of {shortened(roles, 6)}: the two graphs differ there."
