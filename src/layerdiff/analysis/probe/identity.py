"""Compares what a server says of its model with `--model`."""

import math
import re

from layerdiff.analysis.probe.subject import Subject
from layerdiff.errors import InputError
from layerdiff.models.model import Model
from layerdiff.servers.server import Server, Top
from layerdiff.servers.sizes import sizes_of

_QUANTISED_BELOW = 12  # bits for each weight
_PADDING = 1024
_QUANTISED_NAME = re.compile(
    r"(?<![a-z0-9])(i?q[1-8]_[0-9a-z_]+|awq|gptq|int[48]|(mx|nv)?fp[48]|[2-8]-?bit|w[48]a\d+)", re.I
)


def wrong_model(server: Server, model: Model, evidence: str) -> InputError:
    named = f", {server.connection.quoted(server.model)}," if server.model else ""
    return InputError(
        f"The server's model{named} is not {model.name}: {evidence}. Pass the model that it loaded as --model."
    )


def refuse_other_model(server: Server, model: Model) -> None:
    own = sizes_of(model)
    # A file may hold a tied head twice, and tables that are not weights.
    spare = own["vocabulary"] * own["width"] + own["parameters"] // 8
    for name, slack in {"width": 0, "vocabulary": _PADDING, "parameters": spare}.items():
        if abs(server.sizes.get(name, own[name]) - own[name]) > slack:
            raise wrong_model(server, model, f"it gives {server.sizes[name]:,} for its {name}, not {own[name]:,}")


def weights_differ(server: Server, model: Model) -> bool | None:
    """Whether one of the two is quantised, and not as the other. None where the server does not say."""
    if not (server.sizes.get("bytes") and server.sizes.get("parameters")):
        return None
    own, theirs = (8 * sizes["bytes"] / sizes["parameters"] for sizes in (sizes_of(model), server.sizes))
    return min(own, theirs) < _QUANTISED_BELOW and not math.isclose(own, theirs, rel_tol=0.002)


def named_as_quantised(server: Server, model: Model) -> bool:
    plain = all(tensor.block == 1 for tensor in model.store.tensors.values())
    return plain and bool(_QUANTISED_NAME.search(server.model.rpartition("/")[2]))


def refuse_other_vocabulary(subject: Subject, tops: list[Top]) -> None:
    """Only ids and plain words count, since servers write other tokens in many ways."""
    identify = subject.spelling.identify
    names = {name for top in tops for name, _ in top}
    names = {name for name in names if isinstance(name, int) or (name.isascii() and name.strip().isalpha())}
    strangers = sorted(
        str(name)
        for name in names
        if identify(name) is None and (isinstance(name, int) or identify(f" {name}") is None)
    )
    if len(strangers) > max(len(names) / 25, 3):
        evidence = f"it predicts {len(strangers)} tokens that the vocabulary lacks, such as {strangers[-1][:40]!r}"
        raise wrong_model(subject.server, subject.model, evidence)
