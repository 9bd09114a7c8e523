"""Checks the ids that a server makes of text: by the ids if it shows them, and otherwise by their count."""

from dataclasses import replace

from layerdiff.analysis.audit.tokens import HARD_STRINGS
from layerdiff.analysis.probe.framing import PLAIN, count_plain, find_encoding
from layerdiff.analysis.probe.identity import wrong_model
from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.subject import Encoding, Subject, user_says
from layerdiff.errors import InputError
from layerdiff.inputs.comparison import compare_tokens
from layerdiff.report.text import counted
from layerdiff.servers.server import Request

_MARKERS = 16
_SPECIAL = "special tokens"


def settle_endpoint(subject: Subject, outcome: Outcome) -> None:
    """Fall back on chats where the server runs no text as it is."""
    server = subject.server
    if server.takes_text and not server.takes_ids and server.takes_chat:
        counts = {server.complete(Request(each)).prompt_length for each in (PLAIN[0], user_says(PLAIN[0]))}
        if len(counts) == 1 and None not in counts:
            outcome.notes.append("The server applies its chat template to plain text too, so it was sent only chats.")
            server.use_chats_only()
    if not server.takes_text:
        if subject.template is None:
            raise InputError(
                f"The server takes only chats, and {subject.model.name} has no chat template. "
                "Pass a copy of the model that has the server's template."
            )
        subject.encoding = subject.wrapping()


def check_tokens(subject: Subject, outcome: Outcome) -> None:
    """Also sets `subject.encoding` to what the server does."""
    server = subject.server
    if server.takes_text and (ids := server.tokenize(PLAIN[0])) is not None:
        _check_ids(subject, ids, outcome)
        return
    counts = count_plain(subject)
    if not server.takes_text:
        subject.counts_trusted = counts is not None
        return
    find_encoding(subject, counts, outcome)
    if subject.counts_trusted:
        _check_counts(subject, outcome)
    else:
        outcome.gaps.append(
            "The ids of hard strings: the server gives neither ids nor counts that fit the model's tokenizer. "
            "A wrong BOS or split special tokens show only where they change its text."
        )


def add_differences(subject: Subject, actual: list[int], expected: list[int], label: str, outcome: Outcome) -> bool:
    """Add the findings for two lists of ids. False if they are not the same text."""
    try:
        findings = compare_tokens(subject.tokenizer_source, actual, expected, ("", ""))
    except InputError:
        return False
    for finding in findings:
        if not outcome.has(finding.causes[0].id):
            finding.scope.text = finding.scope.text.replace("the input", label, 1)
            outcome.findings.append(replace(finding, source="server"))
    return bool(findings) or actual == expected


def _hard_strings(subject: Subject) -> dict[str, str]:
    added = sorted(subject.tokenizer.get_added_tokens_decoder().items())
    markers = [token.content for _, token in added if token.special][:_MARKERS]
    # Servers drop a BOS that starts a text, and SentencePiece differs from its copies in the space after a marker.
    return HARD_STRINGS | ({_SPECIAL: "x" + "".join(markers)} if markers else {})


def _check_ids(subject: Subject, plain: list[int], outcome: Outcome) -> None:
    server, right = subject.server, subject.right_encoding
    body = subject.encode(PLAIN[0], Encoding())
    if len(set(body) & set(plain)) < len(set(body)) / 2 and subject.spelling.text(body).strip() not in (
        subject.spelling.text(plain)
    ):
        raise wrong_model(server, subject.model, f"its ids for {PLAIN[0]!r} are {plain[:8]}, not {body[:8]}")
    start = next((index for index in range(len(plain)) if plain[index : index + len(body)] == body), None)
    if start is not None:
        subject.encoding = Encoding(tuple(plain[:start]), tuple(plain[start + len(body) :]))
    found = subject.encoding
    if found.tail != right.tail:
        fault = "tokens.eos_unwanted" if len(found.tail) > len(right.tail) else "tokens.eos_missing"
        outcome.blame(fault, f"the end of every text: ids {list(found.tail)}, where the model needs {list(right.tail)}")
    for label, text in {"plain text": PLAIN[0], **_hard_strings(subject)}.items():
        ids = server.tokenize(text) or []
        actual, expected = ids[: len(ids) - len(found.tail)], subject.encode(text, replace(right, tail=()))
        outcome.checked += 1
        subject.text_known &= ids == subject.encode(text)
        if not add_differences(subject, actual, expected, label, outcome):
            theirs = subject.spelling.text(actual)
            outcome.blame("tokens.vocabulary", f"{label}: its ids spell {theirs[:80]!r}, not {text[:80]!r}", "partial")
    # The endpoint that shows ids need not share its code with the one that runs them.
    length = subject.ask(subject.spelt(PLAIN[0])).prompt_length
    if length is not None and length != len(plain) and not outcome.findings:
        find_encoding(subject, count_plain(subject), outcome)


def _check_counts(subject: Subject, outcome: Outcome) -> None:
    if not subject.text_known:
        return
    wrong: dict[str, str] = {}
    for label, text in {"plain text": " ".join(PLAIN), **_hard_strings(subject)}.items():
        prompt = subject.spelt(text)
        count = subject.ask(prompt).prompt_length or 0
        outcome.checked += 1
        evidence = f"{label}: {counted(count, 'token')}, where the model's tokenizer gives {len(prompt.ids)}"
        if label == _SPECIAL and count > len(prompt.ids) + 1:
            subject.encoding = replace(subject.encoding, splits_special=True)
            alike = count == len(subject.encode(text))
            outcome.blame("tokens.special_split", evidence, "reproduced" if alike or wrong else "partial")
            subject.text_known &= alike
        elif count != len(prompt.ids):
            wrong[label] = evidence
    if wrong:
        subject.text_known = False
        outcome.blame("tokens.boundaries", "; ".join(list(wrong.values())[:3]), strings=list(wrong))
    outcome.gaps.append("Other ids of the same number: the server gives only the count of a prompt's tokens.")
