"""Checks the prompt that a server makes of a chat."""

import re
from dataclasses import replace
from difflib import SequenceMatcher

from layerdiff.analysis.probe.greedy import judge_greedy
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.subject import Encoding, Subject, user_says
from layerdiff.analysis.probe.tokens import add_differences
from layerdiff.errors import InputError
from layerdiff.report.text import counted
from layerdiff.servers.connection import Refusal
from layerdiff.servers.server import Chat, Request

_QUESTION = "Who are you, and what is 2 + 2?"
_TURNS = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": _QUESTION},
]
_CHATS = {
    "a chat of one message": user_says(_QUESTION),
    "a chat of three turns": Chat(_TURNS),
    "a chat with a system message": Chat([{"role": "system", "content": "Be brief."}, *_TURNS]),
}
_DATE = re.compile(r"\d+ \w+ \d{4}|\w+ \d+, \d{4}|[\d-]{10}")
_WRITTEN = 16
_CONTEXT = 12  # characters on each side of a change
_SHOWN = 300


def check_chats(subject: Subject, outcome: Outcome) -> bool:
    """By ids or by counts. Returns whether the server showed its ids."""
    server, template = subject.server, subject.template
    if not server.takes_chat or template is None:
        outcome.gaps.append(f"Chats: {'the model has no template' if server.takes_chat else 'this API takes none'}.")
        return False
    shown = False
    for label, chat in _CHATS.items():
        try:
            text = template.render(chat.messages)
        except InputError:  # some templates take no system message
            continue
        try:
            ids = server.tokenize(chat)
            count = server.complete(Request(chat)).prompt_length if ids is None else None
        except Refusal as refusal:
            if refusal.status not in (400, 422, 500):
                raise
            outcome.blame("tokens.template", f"{label}, which the model's template takes: {refusal}", "partial")
            continue
        shown |= ids is not None
        if ids is not None:
            _compare_ids(subject, ids, text, label, outcome)
        elif count is not None and subject.counts_trusted:
            _compare_counts(subject, count, text, label, outcome)
    if not server.takes_text:
        subject.text_known = not outcome.has("tokens.template")
        outcome.gaps.append("The ids of hard strings: the server takes only chats.")
    return shown


def check_chat_by_text(subject: Subject, outcome: Outcome) -> None:
    """For a server that shows no ids, and whose forward pass is known to be right."""
    server = subject.server
    if subject.template is None or subject.encoding.wraps or outcome.findings:
        return
    prompt = subject.instruction(_QUESTION)
    if not server.takes_chat:
        assert isinstance(prompt.content, str)
        reply = subject.ask(prompt, _WRITTEN)
        fit = judge_greedy(subject, prompt.ids, reply)
        outcome.checked += bool(fit.steps)
        if fit.plausible:
            return
        split = replace(subject.encoding, splits_special=True)
        if judge_greedy(subject, subject.encode(prompt.content, split), reply).plausible:
            subject.encoding = split
            outcome.blame("tokens.special_split", "a chat's prompt: its greedy text is the model's with this fault")
        else:
            subject.text_known = False
            title = "The greedy text after special tokens is not the model's"
            outcome.unexplained(title, fit.evidence, "log the ids that the server makes of a chat's prompt")
        return
    reply = server.complete(Request(user_says(_QUESTION), _WRITTEN))
    fit = judge_greedy(subject, prompt.ids, reply)
    if not fit.plausible and not judge_greedy(subject, subject.encode(_QUESTION, subject.wrapping()), reply).plausible:
        outcome.blame("tokens.template", f"the greedy reply to a chat, at {fit.evidence}", "partial")


def _compare_ids(subject: Subject, ids: list[int], text: str, label: str, outcome: Outcome) -> None:
    outcome.checked += 1
    expected = subject.encode(text, Encoding())
    if subject.encoding.tail and tuple(ids[-len(subject.encoding.tail) :]) == subject.encoding.tail:
        ids = ids[: -len(subject.encoding.tail)]  # reported for plain text
    if ids == expected or ids == _framed(subject, expected):
        return
    theirs, ours = (subject.spelling.text(each) for each in (ids, expected))
    marker = "" if subject.bos is None else subject.spelling.text([subject.bos])

    def body(text: str) -> str:
        """Without BOS, and without the spaces after markers in which SentencePiece and its copies differ."""
        text = re.sub(r"([>\]]) ", r"\1", text)
        return re.sub(f"^({re.escape(marker)})+", "", text) if marker else text

    if body(theirs) == body(ours):
        if theirs.count(marker) == ours.count(marker) and theirs != ours:
            outcome.notes.append(f"In {label}, the server's tokenizer has other spaces after special tokens.")
        else:
            add_differences(subject, ids, expected, label, outcome)
    elif _dated(subject) and _DATE.sub("", theirs) == _DATE.sub("", ours):
        outcome.notes.append(f"In {label}, the server writes another date.")
    else:
        difference = word_diff(ours, theirs)
        evidence = f"{label}, as [-the model's template-]{{+the server+}}: {difference}"
        outcome.blame("tokens.template", evidence, diff=difference, server=theirs[:2000], model=ours)


def _compare_counts(subject: Subject, count: int, text: str, label: str, outcome: Outcome) -> None:
    outcome.checked += 1
    expected = subject.encode(text, Encoding())
    if count in (len(expected), len(_framed(subject, expected))):
        if subject.encoding.wraps and count > len(expected):
            subject.encoding = replace(subject.encoding, head=subject.right_encoding.head)
        return
    evidence = f"{label}: {counted(count, 'token')}, where the model's template gives {len(expected)}"
    if outcome.findings and (count == len(subject.encode(text)) or not subject.text_known):
        return  # a fault that plain text showed
    if count == len(expected) + 1 and subject.right_encoding.head and expected[0] == subject.bos:
        outcome.blame("tokens.bos_doubled", evidence)
        if subject.encoding.wraps:
            subject.encoding = replace(subject.encoding, head=subject.right_encoding.head)
    elif count == len(subject.encode(text, Encoding(splits_special=True))):
        outcome.blame("tokens.special_split", evidence)
        if subject.encoding.wraps:
            subject.encoding = replace(subject.encoding, splits_special=True)
    else:
        outcome.blame("tokens.template", evidence, tokens=count, model=len(expected))


def _framed(subject: Subject, ids: list[int]) -> list[int]:
    """Where a model wants BOS and its template writes none, servers differ in whether they add it."""
    head = subject.right_encoding.head
    return ids if tuple(ids[: len(head)]) == head else [*head, *ids]


def _dated(subject: Subject) -> bool:
    return bool(subject.template and "strftime_now" in subject.template.source)


def word_diff(old: str, new: str) -> str:
    """The changes on one line, marked as `git diff --word-diff` marks them."""
    first, second = (re.findall(r"<[^<>\s]*>|\w+|.", text[:4000], re.DOTALL) for text in (old, new))
    parts = []
    for tag, *bounds in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        removed, added = "".join(first[bounds[0] : bounds[1]]), "".join(second[bounds[2] : bounds[3]])
        if tag != "equal":
            parts.append(f"[-{removed}-]" * bool(removed) + f"{{+{added}+}}" * bool(added))
        else:
            parts.append(removed if len(removed) <= 3 * _CONTEXT else f"{removed[:_CONTEXT]}…{removed[-_CONTEXT:]}")
    text = "".join(parts)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
