"""Finds the order in which a server's filters run. Any order is right, but one must fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from typing import Any

from layerdiff.analysis.probe.outcome import Outcome
from layerdiff.analysis.probe.sampling.draws import LOOKS, REFUTED, UNLIKELY, Draws, Hypothesis, best_design
from layerdiff.analysis.probe.sampling.filters import values_of
from layerdiff.analysis.probe.sampling.shares import ORDER
from layerdiff.analysis.probe.sampling.spots import Spot
from layerdiff.analysis.probe.subject import Subject
from layerdiff.numerics.sampling import Filters

# Top-k gives the same result on either side of the temperature, and of min-p.
_PAIRS = (("temperature", "top_p"), ("temperature", "min_p"), ("top_k", "top_p"), ("min_p", "top_p"))
KNOWN_ORDERS = {
    "llama.cpp": ("top_k", "top_p", "min_p", "temperature"),
    "transformers": ("temperature", "top_k", "top_p", "min_p"),
    "vLLM": ("temperature", "min_p", "top_k", "top_p"),
}
_HOT = 2.0


def check_order(subject: Subject, spots: list[Spot], working: list[str], outcome: Outcome) -> None:
    shown: list[tuple[str, str]] = []
    unsettled = []
    for pair in (each for each in _PAIRS if set(each) <= set(working)):
        design = best_design(spots, partial(_designs, pair))
        if design is None:
            unsettled.append(pair)
            continue
        spot, *hypotheses = design
        draws = Draws(subject, spot, hypotheses[0].filters)
        for count in LOOKS:
            draws.extend(count)
            (least, _), (most, likelier) = sorted((draws.p_value(each), index) for index, each in enumerate(hypotheses))
            if most < REFUTED or (least < UNLIKELY and most > 0.02):
                break
        lenient = [replace(each, lenient=True) for each in hypotheses]
        if max(map(draws.p_value, lenient)) < REFUTED and draws.held_still():
            title = f"No order of {' and '.join(pair)} gives the server's draws"
            outcome.unexplained(
                title, draws.describe(lenient[likelier]), "log what each filter keeps, when both are set"
            )
            return
        if least < UNLIKELY <= most:
            shown.append((pair[likelier], pair[1 - likelier]))
        else:
            unsettled.append(pair)
    if unsettled:
        outcome.gaps.append(f"The order of {'; '.join(' and '.join(pair) for pair in unsettled)}: the draws fit both.")
    if shown:
        outcome.notes.append(_describe(shown, working, complete=not unsettled))


def _designs(pair: tuple[str, str], spot: Spot) -> Iterator[tuple[Hypothesis, Hypothesis]]:
    """The first of the pair changes the distribution in which the second finds its cut."""
    first, second = pair
    likely = spot.probabilities
    firsts = [_HOT] if first == "temperature" else values_of(first, spot)[-2:]
    seconds = values_of(second, spot)
    if first != "temperature":
        # After the first filter has renormalised, fewer tokens reach the same mass.
        seconds = [*seconds[-3:], *(round(float(0.6 * likely[0] / likely[:count].sum()), 3) for count in (4, 8))]
    rest = [name for name in ORDER if name not in pair]
    for values in product(firsts, seconds):
        settings: dict[str, Any] = dict(zip(pair, values, strict=True))
        filters = Filters(**settings)
        yield Hypothesis(filters, (first, second, *rest), False), Hypothesis(filters, (second, first, *rest), False)


def _describe(shown: list[tuple[str, str]], working: list[str], complete: bool) -> str:
    def fits(order: tuple[str, ...]) -> bool:
        return all(order.index(first) < order.index(second) for first, second in shown)

    known = [name for name, order in KNOWN_ORDERS.items() if fits(order)]
    order = KNOWN_ORDERS[known[0]] if known else next(filter(fits, permutations(ORDER)), None)
    if complete and order:
        text = f"The filters run in the order {', '.join(name for name in order if name in working)}"
    else:
        text = f"The server runs {'; '.join(f'{first} before {second}' for first, second in shown)}"
    return f"{text}, as in {' or '.join(known)}." if known else f"{text}."
