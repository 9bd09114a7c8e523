"""Checks that a server's sampler does what each request asks."""

from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.sampling.filters import check_filters, check_plain_draws
from layerdiff.analysis.probe.sampling.order import check_order
from layerdiff.analysis.probe.sampling.penalty import check_penalty
from layerdiff.analysis.probe.sampling.seed import check_seed
from layerdiff.analysis.probe.sampling.shares import ORDER
from layerdiff.analysis.probe.sampling.spots import find_spots
from layerdiff.analysis.probe.sampling.stop import check_stop
from layerdiff.analysis.probe.subject import Subject
from layerdiff.servers.server import EXTENSIONS


def check_sampling(subject: Subject, model_fits: bool, outcome: Outcome) -> None:
    """`model_fits` says whether the reference predicts the server. If not, only the server's own numbers count."""
    server = subject.server
    working: list[str] = []
    if subject.overrun and not server.gives_tops:
        outcome.gaps.append("Temperature, the filters and the seed: single tokens cannot be drawn.")
    elif not (spots := find_spots(subject, model_fits)):
        outcome.gaps.append("Temperature, the filters and the seed: the server's probabilities are not known.")
    elif draws := check_plain_draws(subject, spots, outcome):
        working += check_filters(subject, spots, outcome)
        check_order(subject, spots, working, outcome)
        working += ["seed"] * check_seed(draws, outcome)
    if "repetition_penalty" in server.settings and not outcome.has("sampling.temperature_ignored"):
        working += ["repetition_penalty"] * check_penalty(subject, model_fits, outcome)
    working += ["stop"] * check_stop(subject, outcome)

    lacking = EXTENSIONS - server.settings
    if not server.promises_settings and EXTENSIONS.isdisjoint(working):
        # Such a server has just what OpenAI's API has, and passes over fields that it does not know.
        ignored = {f"sampling.{name}_ignored": name for name in EXTENSIONS}
        lacking |= {name for fault_id, name in ignored.items() if outcome.has(fault_id)}
        outcome.findings = [each for each in outcome.findings if not any(cause.id in ignored for cause in each.causes)]
    if lacking:
        outcome.notes.append(f"The server has no {', '.join(sorted(lacking))}, which OpenAI's API does not ask of it.")
    if working:
        outcome.notes.insert(0, f"These have their effect: {', '.join(working)}.")
    # Stop strings alone do not make a checked sampler, nor show that its faults are fixed.
    outcome.checked += len(set(working) & set(ORDER))
