"""The bounds and the error rates behind a probe's tests of a sampler."""

from itertools import permutations

import numpy as np
import pytest

from layerdiff.analysis.probe import haiku
from layerdiff.analysis.probe.sampling import draws, seed
from layerdiff.analysis.probe.sampling.shares import CUTS, ORDER, enclose, shares_beyond
from layerdiff.numerics import sampling
from layerdiff.numerics.sampling import Filters

STEPS = {
    "temperature": sampling.apply_temperature,
    "top_k": sampling.keep_top_k,
    "top_p": sampling.keep_top_p,
    "min_p": sampling.keep_min_p,
}


@pytest.mark.parametrize("margin", [0.0, 0.2])
def test_the_bounds_hold_for_every_order_from_the_likeliest_tokens_alone(margin):
    generator, widths = np.random.default_rng(0), []
    for order in permutations(ORDER):
        known = sampling.log_softmax(np.sort(generator.normal(0, 3, 2000))[::-1])
        filters = Filters(1.0, *(generator.choice(each).item() for each in ([0.3, 1, 2], [0, 4], [0.5, 1], [0, 0.1])))
        logits = known + generator.uniform(-margin, margin, len(known)) / 2
        for name in order:
            logits = STEPS[name](logits, getattr(filters, name))
        beyond = 1 - np.cumsum(sampling.softmax(logits))[CUTS - 1]
        least, most = shares_beyond(enclose(known[:20], len(known), margin), filters, order)
        assert (least - 1e-9 <= beyond).all() and (beyond <= most + 1e-9).all(), (order, filters)
        widths.append(most - least)
    assert np.median(widths) < 0.01 + margin


def test_the_false_alarm_rates_add_up_to_less_than_one_in_a_thousand():
    assert draws.FALSE_ALARM + seed.FALSE_ALARM + haiku.FALSE_ALARM + haiku.CANNED_CHANCE < 1e-3


def test_each_minute_has_its_word():
    words = [haiku.minute_word(minute) for minute in range(60)]
    assert (len(set(words)), words[0], words[19], words[40], words[59]) == (
        60,
        "zero",
        "nineteen",
        "forty",
        "fifty-nine",
    )
