"""RoPE that turns the wrong pairs, or turns them at the wrong speed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from layerdiff.faults.definition import Edit, Family, Site, Variant, fault
from layerdiff.faults.edits import change
from layerdiff.faults.solvers import fit_frequencies, pair_turns
from layerdiff.faults.varieties import OddRope
from layerdiff.faults.wording import counted
from layerdiff.graph.rope import Rope

_PAIRS = "each head's values turn in the pairs that its Q and K rows are laid out for"
_USUAL_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7)


@fault(
    "rope_pairing.adjacent",
    Rope,
    does="RoPE rotates neighbouring dimensions (2i, 2i+1)",
    needs="these weights pair the two halves of a head (i, i + size/2)",
    fix="rotate the two halves of each head, or permute the Q and K rows when loading",
)
def _adjacent(site: Site[Rope]) -> Iterator[Variant]:
    if site.operation.pairing == "halves":
        yield Variant(change(pairing="adjacent"))


@fault(
    "rope_pairing.halves",
    Rope,
    does="RoPE rotates the two halves of each head (i, i + size/2)",
    needs="these Q and K rows are laid out for neighbouring pairs (2i, 2i+1)",
    fix="rotate neighbouring dimensions, or undo the permutation of the Q and K rows",
)
def _halves(site: Site[Rope]) -> Iterator[Variant]:
    if site.operation.pairing == "adjacent":
        yield Variant(change(pairing="halves"))


@fault(
    "rope_pairing.direction",
    Rope,
    does="RoPE has the wrong signs in its rotation",
    needs="(a, b) becomes (a cos − b sin, b cos + a sin)",
    fix="correct the signs and places of sine and cosine",
)
def _direction(site: Site[Rope]) -> Iterator[Variant]:
    for name, signs in {"backwards": (1, -1), "both sines added": (1, 1), "both sines subtracted": (-1, -1)}.items():
        yield Variant(change(OddRope, signs=signs), name, {"form": name}, rare=name != "backwards")
    yield Variant(change(OddRope, swapped=True), "sine and cosine swapped", {"form": "swapped"}, rare=True)


@fault(
    "rope_pairing.table_layout",
    Rope,
    does="RoPE's cosine and sine tables are laid out for the other pairing than its rotation",
    needs=_PAIRS,
    fix="build the tables and the rotation for the same pairing",
)
def _table_layout(site: Site[Rope]) -> Iterator[Variant]:
    right = site.operation.pairing
    other = "adjacent" if right == "halves" else "halves"
    yield Variant(change(OddRope, table_pairing=other), "the tables are wrong", {"wrong": "tables"})
    yield Variant(change(OddRope, pairing=other, table_pairing=right), "the rotation is wrong", {"wrong": "rotation"})


@fault(
    "rope_pairing.across_heads",
    Rope,
    does="RoPE treats a whole row as one head",
    needs=_PAIRS,
    fix="restart the pairs and their frequencies at each head",
)
def _across_heads(site: Site[Rope]) -> Iterator[Variant]:
    yield Variant(lambda node: change(head_size=node.width, rotated=node.width)(node), rare=True)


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
    if scaling := site.operation.scaling:

        def rescaled(value: float) -> Edit:
            return change(
                base=value, divisors=scaling(replace(site.operation, base=value, divisors=(1.0,)).frequencies)
            )

        yield Family("base", rescaled, _USUAL_BASES, base, params={"bands": "from that base"})


@fault(
    "rope_frequency.scaling_ignored",
    Rope,
    does="RoPE ignores the model's frequency scaling",
    needs="each frequency divided by its factor from rope_scaling",
    fix="pass the scaling factors to the RoPE kernel",
)
def _scaling_ignored(site: Site[Rope]) -> Iterator[Variant]:
    if set(site.operation.divisors) != {1.0}:
        yield Variant(change(divisors=(1.0,)))


@fault(
    "rope_frequency.scaling",
    Rope,
    does="RoPE divides its angles by the wrong factor",
    needs="the scaling in the config, and no other",
    fix="check the scaling factor, and that RoPE runs exactly once",
)
def _scaling(site: Site[Rope]) -> Iterator[Family]:
    divisors = np.array(site.operation.divisors)
    yield Family(
        "divisor",
        lambda value: change(divisors=tuple(divisors * value)),
        (0.5, 0.8, 1.25, 2, 4, 8),
        1.0,
        {"as if RoPE ran twice": 0.5},
    )
    if divisors.max() > divisors.min():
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
    does="RoPE turns only a part of each head",
    needs="every value of a head turns",
    fix="set the rotary dimension to the head size",
)
def _rotated_width(site: Site[Rope]) -> Iterator[Variant]:
    rope = site.operation
    for width in {rope.rotated // 2, rope.rotated // 4, 3 * rope.rotated // 4, 32, 64}:
        if width < rope.rotated and width % 2 == 0:
            rare, detail = width != rope.rotated // 2, f"the first {width} of {rope.head_size} values"
            yield Variant(change(rotated=width), detail, {"width": width}, rare)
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
            yield Variant(change(divisors=tuple(divisors)), detail, solved=True)
