"""Draws single tokens at places where their chances are known, and weighs the counts against hypotheses."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from layerdiff.analysis.probe.sampling.shares import CUTS, ORDER, shares_beyond
from layerdiff.analysis.probe.sampling.spots import Spot
from layerdiff.analysis.probe.subject import Subject
from layerdiff.numerics.formats import Array
from layerdiff.numerics.sampling import Filters
from layerdiff.servers.server import Token

FALSE_ALARM = 5e-4
"""For all the tests of temperature, the filters and their order together."""
LOOKS = (12, 24, 48, 96)
"""The numbers of draws after which an experiment may end."""
_EXPERIMENTS = 13  # plain draws, four settings, each again at its edge, and four pairs
REFUTED = FALSE_ALARM / (_EXPERIMENTS * len(LOOKS) * len(CUTS) * 2)
"""The p-value that it takes to call a server faulty."""
UNLIKELY = 1e-4
"""The p-value that it takes to rule a fault, or another order, out."""
UNLISTED = int(CUTS[-1])


@dataclass(frozen=True)
class Hypothesis:
    filters: Filters
    order: Sequence[str] = ORDER
    lenient: bool = True

    def at(self, spot: Spot) -> Array:
        """`[2, usable cuts]`: the least and the greatest share of draws beyond each."""
        versions = spot.versions if self.lenient else spot.likely_versions
        return shares_beyond(versions, self.filters, self.order)[:, spot.usable]


Designs = Callable[[Spot], Iterable[tuple[Hypothesis, Hypothesis]]]
"""The pairs of hypotheses that could be set against each other at a spot. The first one's filters are sent."""


def separation(first: Array, second: Array) -> float:
    """The widest gap between two sets of bounds."""
    return float(np.maximum(first[0] - second[1], second[0] - first[1]).max())


@dataclass
class Draws:
    """One experiment: the same request with many seeds."""

    subject: Subject
    spot: Spot
    filters: Filters
    seeds: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)

    def draw(self, seed: int) -> Token:
        reply = self.subject.ask(self.spot.prompt, filters=self.filters, seed=seed)
        first = reply.tokens[0] if reply.tokens else reply.text
        return first if isinstance(first, int) else self.subject.spelling.decoded(reply.text).strip()

    def extend(self, count: int) -> None:
        while len(self.tokens) < count:
            self.seeds.append(self.subject.seed())
            self.tokens.append(self.draw(self.seeds[-1]))

    def rank(self, token: Token) -> int:
        """Among the spot's likeliest tokens, or `UNLISTED`."""
        ids = self.spot.ids[: CUTS[self.spot.usable][-1]]
        names = [each if isinstance(token, int) else self.subject.spelling.text([each]).strip() for each in ids]
        return names.index(token) if token in names else UNLISTED

    @property
    def beyond(self) -> Array:
        """For each usable cut, the number of draws past it."""
        ranks = np.array([self.rank(token) for token in self.tokens])
        counts: Array = (ranks[:, None] >= CUTS[self.spot.usable]).sum(axis=0)
        return counts

    def tails(self, hypothesis: Hypothesis) -> Array:
        """`[cuts]`: the chance of a count as far outside the hypothesis's bounds as this."""
        from scipy.special import bdtr, bdtrc

        (least, most), beyond, count = hypothesis.at(self.spot), self.beyond, len(self.tokens)
        tails: Array = np.minimum(bdtr(beyond, count, least), bdtrc(beyond - 1, count, most))
        return tails

    def p_value(self, hypothesis: Hypothesis) -> float:
        return float(self.tails(hypothesis).min())

    def held_still(self) -> bool:
        """Whether the server still gives the spot's probabilities. If not, the draws say nothing of its sampler."""
        subject, spot = self.subject, self.spot
        tops = subject.ask(spot.prompt, top=True).tops[:1] if subject.server.gives_tops else ()
        now = next(iter(subject.spelling.read_tops(tops)), {})
        before = dict(zip(spot.ids, np.log(spot.probabilities), strict=True))
        moves = [now[token] - before[token] for token in spot.ids[:UNLISTED] if token in now]
        return not now or (bool(moves) and max(moves) - min(moves) <= 2 * spot.margin)

    def describe(self, hypothesis: Hypothesis) -> str:
        """The count that speaks most against a hypothesis."""
        index = int(self.tails(hypothesis).argmin())
        cut, (least, most) = CUTS[self.spot.usable][index], hypothesis.at(self.spot)[:, index]
        asked = ", ".join(
            f"{name} {value:.3g}"
            for name in ORDER
            if (value := getattr(self.filters, name)) != getattr(Filters(), name)
        )
        among = "the likeliest token" if cut == 1 else f"among the {cut} likeliest tokens"
        expected = "none" if most < 0.005 else f"{least:.0%} to {most:.0%}"
        return (
            f"{asked or 'temperature 1'}: {self.beyond[index]} of {len(self.tokens)} draws are not {among}, "
            f"where {expected} should be (p = {self.p_value(hypothesis):.0e})"
        )


def best_design(
    spots: Iterable[Spot], designs: Designs, bonus: Hypothesis | None = None
) -> tuple[Spot, Hypothesis, Hypothesis] | None:
    """The spot and the pair of hypotheses that draws tell apart best. Being far from `bonus` too breaks ties."""
    best, best_score = None, 0.0
    for spot in spots:
        for first, second in designs(spot):
            bounds = first.at(spot)
            gap = separation(bounds, second.at(spot))
            score = min(gap, 0.55) + (0.3 * max(separation(bounds, bonus.at(spot)), 0) if bonus else 0) + gap / 100
            if gap > 0.1 and score > best_score:
                best, best_score = (spot, first, second), score
    return best
