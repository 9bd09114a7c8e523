"""RoPE that turns its pairs at the wrong speed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import chain, change, rebuild
from layerdiff.faults.layer_kinds import from_other_kind, local_layers
from layerdiff.faults.solvers import fit_frequencies, pair_turns
from layerdiff.faults.wording import counted
from layerdiff.graph.rope import Rope

_USUAL_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7)


def _rescaled(**wrong: Any) -> Edit:
    """Set parameters, in an engine that works the bands of the scaling out from its own wrong frequencies."""

    def make(rope: Rope) -> Rope:
        unscaled = replace(rope, divisors=(1.0,), **wrong)
        return replace(unscaled, divisors=rope.scaling(unscaled.frequencies) if rope.scaling else rope.divisors)

    return rebuild(make)


@fault(
    "rope_frequency.base",
    Rope,
    does="RoPE uses the wrong base",
    needs="the base in the config (rope_theta)",
    fix="read the base from the model's config, for every layer",
)
def _base(site: Site[Rope]) -> Iterator[Family]:
    base = site.operation.base
    known = {"the square root of the base, as with exponent i/size": base**0.5, "the square of the base": base**2}
    yield Family("base", lambda value: change(base=value), (*_USUAL_BASES, base**0.5, base**2), base, known)
    if site.operation.scaling:
        yield Family(
            "base", lambda value: _rescaled(base=value), _USUAL_BASES, base, known, {"bands": "from that base"}
        )


@fault(
    "rope_frequency.exponent",
    Rope,
    does="RoPE's frequencies have the wrong exponent",
    needs="frequency base^(−2i/size) for pair i",
    fix="divide in floating point, and negate the exponent",
)
def _exponent(site: Site[Rope]) -> Iterator[Variant]:
    forms = {"0, as integer division makes it": 1.0, "it is not negated": 1 / site.operation.base}
    for form, base in forms.items():
        yield Variant(_rescaled(base=base), form, {"form": form}, rare=True)


@fault(
    "rope_frequency.scaling_ignored",
    Rope,
    does="RoPE ignores the model's frequency scaling",
    needs="each frequency divided by its factor from rope_scaling",
    fix="pass the scaling factors to the RoPE kernel",
)
def _scaling_ignored(site: Site[Rope]) -> Iterator[Variant]:
    rope = site.operation
    unscaled = change(divisors=(1.0,), long_divisors=None)
    if set(rope.divisors) != {1.0} or rope.long_divisors or (local_layers(site.graph) and not site.evidence):
        yield Variant(unscaled)
    if rope.magnitude != 1:
        yield Variant(chain(unscaled, change(magnitude=1.0)), "and its attention factor", {"attention_factor": 1})


@fault(
    "rope_frequency.bands",
    Rope,
    does="RoPE scales the wrong pairs",
    needs="fast pairs left alone, slow pairs divided by the factor, and a blend between them",
    fix="check the ramp between the two bands, and the original context length that places it",
)
def _bands(site: Site[Rope]) -> Iterator[Variant]:
    divisors = np.array(site.operation.divisors)
    if site.operation.scaling and (factor := float(divisors.max())) > 1:
        forms = {
            "all of them, as in linear scaling": (factor,),
            "the ramp runs the other way": tuple(1 / (1 + 1 / factor - 1 / divisors)),
        }
        for form, wrong in forms.items():
            yield Variant(change(divisors=wrong), form, {"form": form})
        linear = change(divisors=(factor,), magnitude=1.0)
        if site.operation.magnitude != 1:
            yield Variant(linear, "all of them, with no attention factor", {"form": "linear"})


@fault(
    "rope_frequency.long_factors",
    Rope,
    does="LongRoPE uses the wrong set of factors",
    needs="short_factor in calls that end within original_max_position_embeddings, and long_factor in the others",
    fix="choose by the length of the sequence; an engine that goes by its context size differs on short input",
)
def _long_factors(site: Site[Rope]) -> Iterator[Variant]:
    short, long = site.operation.divisors, site.operation.long_divisors
    forms = {
        "always the short ones": change(long_divisors=None),
        "always the long ones": change(divisors=long, long_divisors=None),
        "the two are swapped": change(divisors=long, long_divisors=short),
    }
    for form, edit in forms.items() if long else ():
        yield Variant(edit, form, {"form": form}, rare=form == "the two are swapped")


@fault(
    "rope_frequency.layer_kind",
    Rope,
    does="RoPE has the settings of the other kind of layer",
    needs="rope_local_base_freq and no scaling in the local layers; rope_theta and its scaling in the global ones",
    fix="keep a table for each kind of layer, and choose by layer_types",
)
def _layer_kind(site: Site[Rope]) -> Iterator[Variant]:
    def taking(names: tuple[str, ...], other: Rope) -> Edit:
        return change(**{name: getattr(other, name) for name in names})

    ropes = [node.operation.core for node in site.graph if node.role == site.node.role]
    differing = {
        label: names
        for label, names in {"base": ("base",), "scaling": ("divisors", "magnitude")}.items()
        if len({getattr(rope, names[0]) for rope in ropes}) > 1
    }
    if len(differing) == 2:
        differing["base and scaling"] = ("base", "divisors", "magnitude")
    for label, names in differing.items():
        yield from from_other_kind(site, partial(taking, names), label)


@fault(
    "rope_frequency.scaling",
    Rope,
    does="RoPE divides its angles by the wrong factor",
    needs="the scaling in the config, and no other",
    fix="check the scaling factor, and that RoPE runs exactly once",
)
def _scaling(site: Site[Rope]) -> Iterator[Family]:
    def divided(value: float, rope: Rope) -> Rope:
        long = rope.long_divisors and tuple(each * value for each in rope.long_divisors)
        return replace(rope, divisors=tuple(each * value for each in rope.divisors), long_divisors=long)

    divisors = np.array(site.operation.divisors)
    yield Family(
        "divisor",
        lambda value: rebuild(partial(divided, value)),
        (0.5, 0.8, 1.25, 2, 4, 8),
        1.0,
        {"as if RoPE ran twice": 0.5},
    )
    if divisors.max() > divisors.min() and not site.operation.long_divisors:
        # The blend between fast and slow pairs stays, and only the factor changes.
        slowed = (1 - 1 / divisors) / (1 - 1 / divisors.max())
        yield Family(
            "factor",
            lambda value: change(divisors=tuple(1 / (1 - slowed * (1 - 1 / value)))),
            (2, 4, 16, 32),
            float(divisors.max()),
        )


@fault(
    "rope_frequency.rotated_width",
    Rope,
    does="RoPE turns the wrong part of each head",
    needs="every value of a head turns, or the first share that partial_rotary_factor gives",
    fix="set the rotary dimension to the head size times that share",
)
def _rotated_width(site: Site[Rope]) -> Iterator[Variant]:
    rope = site.operation
    if rope.rotated < rope.head_size:
        yield Variant(change(rotated=rope.head_size), f"all {rope.head_size} values", {"width": rope.head_size})
        whole = change(base=rope.base ** (rope.rotated / rope.head_size))
        yield Variant(whole, "at the frequencies of a whole head", {"frequencies": "whole head"})
    for width in {rope.rotated // 2, rope.rotated // 4, 3 * rope.rotated // 4, 32, 64}:
        if width < rope.rotated and width % 2 == 0:
            rare, detail = width != rope.rotated // 2, f"the first {width} of {rope.head_size} values"
            yield Variant(change(rotated=width), detail, {"width": width}, rare)
            if rope.scaling:
                yield Variant(_rescaled(rotated=width), detail, {"width": width, "bands": "from that width"}, rare)
            same_speeds = change(rotated=width, base=rope.base ** (width / rope.rotated))
            yield Variant(same_speeds, detail, {"width": width, "frequencies": "kept"}, rare)
            still = np.where(
                np.arange(rope.rotated // 2) < width // 2, np.resize(rope.divisors, rope.rotated // 2), np.inf
            )
            yield Variant(change(divisors=tuple(still)), f"the first {width // 2} pairs", {"pairs": width // 2}, True)


@fault(
    "rope_frequency.other",
    Rope,
    does="RoPE turns its pairs at other frequencies",
    needs="frequency base^(−2i/size) for pair i, scaled as the config says",
    fix="compare the engine's frequency table with that formula",
)
def _other(site: Site[Rope]) -> Iterator[Variant]:
    rope = site.operation
    if (evidence := site.own) and len(rows := evidence.rows) >= 6:
        fitting = (rows < 3) | (np.arange(len(rows)) % 2 == 0)
        positions = rope.positions(site.run)[rows[fitting]]
        found = fit_frequencies(pair_turns(evidence, rope)[fitting], np.abs(positions))
        ratios = found / rope.frequencies
        changed = np.flatnonzero(np.abs(ratios - 1) > 0.02)
        if len(changed):
            detail = f"{counted('pair', changed)} at {ratios[changed].min():.3g} to {ratios[changed].max():.3g} times"
            divisors = np.resize(rope.divisors, len(found)) / np.where(ratios == 0, 1e-30, ratios)
            yield Variant(change(divisors=tuple(divisors), long_divisors=None), detail, solved=True)
