"""Compares chat templates by the prompts that they make, since two texts can be one template."""

from datetime import datetime

from layerdiff.analysis.audit.findings import file_finding, first_difference, read_off
from layerdiff.analysis.side_checks.result import SideResult
from layerdiff.errors import InputError
from layerdiff.models.chat_template import ChatTemplate, TemplateOverrun
from layerdiff.models.vocabulary import Vocabulary

_SYSTEM = {"role": "system", "content": "Be brief."}
_TURNS = [
    {"role": "user", "content": "Hello "},
    {"role": "assistant", "content": "Hi.\n"},
    {"role": "user", "content": "What is 2 + 2?"},
]
_CHATS = [
    (messages, open_ended)
    for messages in (_TURNS[:1], _TURNS[:2], _TURNS, [_SYSTEM, *_TURNS])
    for open_ended in (True, False)
]
_TODAY = datetime(2025, 1, 2)  # any day will do, if both templates see the same
_FIX = "copy the original's chat template into the file"


def compare_templates(found: Vocabulary, needed: Vocabulary, result: SideResult) -> None:
    for name, template in needed.templates.items():
        label = "chat template" if name == "default" else f"chat template {name!r}"
        does = ""
        if name not in found.templates:
            does = f"lacks the original's {label}"
        elif found.templates[name] != template:
            prompts = list(zip(_render(found.templates[name], needed), _render(template, needed), strict=True))
            differing = [(theirs, ours) for theirs, ours in prompts if ours is not None and theirs != ours]
            if differing:
                does = f"has a {label} that {_difference(*differing[0])}"
            elif any(ours is not None for _, ours in prompts):
                result.gaps.append(
                    f"Tools and options of the {label}: its text differs, but plain chats come out alike."
                )
            else:
                result.gaps.append(f"The {label}: its text differs, and the original's could not be rendered.")
        if does:
            cause = read_off("tokens.template", does, "the original's prompts", _FIX)
            result.findings.append(file_finding(f"The file {does}", cause))


def _difference(theirs: str | None, ours: str) -> str:
    if theirs is None:
        return "fails on a chat that the original's takes"
    start = max(first_difference(theirs, ours) - 12, 0)
    return f"writes {theirs[start : start + 40]!r} for the original's {ours[start : start + 40]!r}"


def _render(template: str, vocabulary: Vocabulary) -> list[str | None]:
    """A prompt for each chat, or None where the template refuses it."""
    renderer = ChatTemplate(template, vocabulary)
    prompts: list[str | None] = [None] * len(_CHATS)
    for index, (messages, open_ended) in enumerate(_CHATS):
        try:
            prompts[index] = renderer.render(messages, open_ended, _TODAY)
        except TemplateOverrun:
            break
        except InputError:
            continue
    return prompts
