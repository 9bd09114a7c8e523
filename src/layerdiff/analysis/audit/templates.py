"""Compares chat templates by the prompts that they make, since two texts can be one template."""

from typing import Any, NoReturn

from layerdiff.analysis.audit.findings import file_finding, first_difference, read_off
from layerdiff.analysis.audit.vocabulary import Vocabulary
from layerdiff.analysis.side_checks.result import SideResult

_SYSTEM = {"role": "system", "content": "Be brief."}
_TURNS = [
    {"role": "user", "content": "Hello "},
    {"role": "assistant", "content": "Hi.\n"},
    {"role": "user", "content": "What is 2 + 2?"},
]
_CHATS = [
    {"messages": messages, "add_generation_prompt": open_ended}
    for messages in (_TURNS[:1], _TURNS[:2], _TURNS, [_SYSTEM, *_TURNS])
    for open_ended in (True, False)
]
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
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    # Sandboxed, because a template is code from a downloaded file.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    names: dict[str, Any] = {"raise_exception": refuse, "strftime_now": lambda pattern: "today"}
    names |= {f"{name}_token": vocabulary.texts.get(ids[0], "") for name, ids in vocabulary.markers.items() if ids}

    def render(chat: dict[str, Any]) -> str | None:
        try:
            return environment.from_string(template).render(names | chat)
        except Exception:  # a template can raise anything
            return None

    return [render(chat) for chat in _CHATS]
