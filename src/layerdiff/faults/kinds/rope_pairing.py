"""RoPE that turns the wrong pairs, or turns them the wrong way."""

from collections.abc import Iterator

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import change
from layerdiff.faults.varieties import OddRope
from layerdiff.graph.rope import Rope

_PAIRS = "each head's values turn in the pairs that its Q and K rows are laid out for"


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
