"""Tokens that go to the wrong experts, or give them the wrong weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import after, around, before, chain, change
from layerdiff.faults.solvers import match_experts
from layerdiff.graph.experts import SCORES, Choose, Experts, Weigh, is_used, largest
from layerdiff.graph.node import Context, Operation
from layerdiff.numerics.formats import Array

_CHOICE = "for each token, the num_experts_per_tok experts with the largest logits"
_WEIGHTS = "the softmax of all logits at the chosen experts, divided by its sum over them if the model renormalises"
_SUM = "the sum, over the chosen experts, of each one's result times its weight"
_MOST_COUNTS = 16


@fault(
    "routing.count",
    Choose,
    does="Each token goes to the wrong number of experts",
    needs=_CHOICE,
    fix="read num_experts_per_tok from the model's config",
)
def _count(site: Site[Choose]) -> Iterator[Variant]:
    right, experts = site.operation.count, site.node.width
    usual = {1, 2, right - 1, right + 1, right // 2, 2 * right, experts}
    if site.own:
        usual.add(int(np.median(site.own.observed.sum(axis=1))))
    for count in sorted(usual.union(range(_MOST_COUNTS)) - {0, right}):
        if 0 < count <= experts:
            yield Variant(change(count=count), f"{count}, not {right}", {"count": count}, rare=count not in usual)


@fault(
    "routing.selection",
    Choose,
    does="Experts are chosen by another rule",
    needs=_CHOICE,
    fix="take the top k of each token's logits, in descending order",
)
def _selection(site: Site[Choose]) -> Iterator[Variant]:
    def best_of_groups(logits: Array) -> Array:
        groups = logits.reshape(*logits.shape[:2], site.operation.count, -1)
        below_best: Array = groups - groups.max(axis=-1, keepdims=True)
        return below_best.reshape(logits.shape)

    rankings: dict[str, Callable[[Array], Array]] = {
        "the smallest logits": np.negative,
        "the logits of largest magnitude": np.abs,
        "the first experts, whatever the logits": lambda logits: 0 * logits - np.arange(logits.shape[-1], dtype="f4"),
    }
    if site.node.width % site.operation.count == 0 and site.operation.count > 1:
        rankings["the best of each group"] = best_of_groups
    for rule, ranking in rankings.items():
        yield Variant(before(0, ranking), rule, {"rule": rule}, rare=ranking is not np.negative)
    for step in (1, -1):
        yield Variant(after(partial(np.roll, shift=step, axis=-1)), f"each id {step:+}", {"shift": step}, not site.own)


@fault(
    "routing.renormalising",
    Weigh,
    does="The weights of the chosen experts are normalised wrongly",
    needs=_WEIGHTS,
    fix="follow norm_topk_prob; a softmax over the chosen logits alone renormalises, and Mixtral always does",
)
def _renormalising(site: Site[Weigh]) -> Iterator[Variant]:
    wrong = not site.operation.renormalised
    detail = "they are made to sum to 1, as by a softmax after the top k" if wrong else "they are not made to sum to 1"
    yield Variant(change(renormalised=wrong), detail, {"renormalised": wrong})


def _weighing(form: Callable[[Array, Array], Array]) -> Edit:
    """Weights from `form(logits, right weights)`, at the chosen experts."""

    def compute(inner: Operation, context: Context, logits: Array, chosen: Array, *rest: Array) -> Array:
        used = is_used(chosen)
        # Under noise, a choice can lie between 0 and 1.
        weights = inner.apply(context, logits, used.astype(np.float32), *rest)
        result: Array = np.where(used, context.rounding.at("intermediate", form(logits, weights)) * chosen, 0)
        return result

    return around(compute)


@fault(
    "routing.score",
    Weigh,
    does="The experts' weights come from another score function",
    needs=_WEIGHTS,
    fix="apply the model's score function to the logits, once",
)
def _score(site: Site[Weigh]) -> Iterator[Variant]:
    def shares(values: Array, weights: Array) -> Array:
        result: Array = values / (values * (weights != 0)).sum(axis=-1, keepdims=True)
        return result

    right = site.operation
    for renormalised in (right.renormalised, not right.renormalised):
        suffix, params = ", renormalised" * renormalised, {"renormalised": renormalised}
        for score in SCORES.keys() - {right.score}:
            yield Variant(change(score=score, renormalised=renormalised), score + suffix, {"score": score, **params})
        twice = chain(change(renormalised=renormalised), before(0, SCORES[right.score]))
        yield Variant(twice, f"{right.score} twice{suffix}", {"score": "twice", **params})
    forms: dict[str, Callable[[Array, Array], Array]] = {
        "the logits themselves": lambda logits, weights: logits,
        "the logits, divided by their sum": shares,
        "a softmax of the right weights": lambda logits, weights: shares(np.exp(weights), weights),
    }
    for score, form in forms.items():
        yield Variant(_weighing(form), score, {"score": score})


@fault(
    "routing.weights",
    Weigh,
    does="The experts' results do not get their own weights",
    needs=_SUM,
    fix="multiply each result by its weight once, and keep ids and weights in the same order",
)
def _weights(site: Site[Weigh]) -> Iterator[Variant]:
    def dealt(key: Callable[[Array], Array], logits: Array, weights: Array) -> Array:
        """The weights, largest first, go to the chosen experts in the order of `key`."""
        order = np.argsort(np.where(weights != 0, key(weights), np.inf), axis=-1, kind="stable")
        result = np.empty_like(weights)
        np.put_along_axis(result, order, -np.sort(-weights, axis=-1), axis=-1)
        return result

    def even(logits: Array, weights: Array) -> Array:
        result: Array = np.ones_like(weights) / (weights != 0).sum(axis=-1, keepdims=True, dtype=np.float32)
        return result

    forms: dict[str, Callable[[Array, Array], Array]] = {
        "they are summed without weights": lambda logits, weights: np.ones_like(weights),
        "they are averaged": even,
        "the weights are applied twice": lambda logits, weights: weights * weights,
        "the weights are in reverse order": partial(dealt, np.asarray),
        "the ids are sorted and the weights are not": partial(dealt, np.zeros_like),
    }
    for detail, form in forms.items():
        yield Variant(_weighing(form), detail, {"form": detail})


def _sending(targets: Sequence[int]) -> Edit:
    """What is meant for expert `i` goes to `targets[i]`, or nowhere if that is -1."""
    matrix = (np.array(targets)[:, None] == np.arange(len(targets))).astype(np.float32)
    return _on_weights(lambda weights: weights @ matrix)


def _on_weights(function: Callable[[Array], Array]) -> Edit:
    edit = before(1, function)
    return lambda node: edit(node) if isinstance(node.operation.core, Experts) else None


@fault(
    "routing.wrong_expert",
    Experts,
    does="Tokens are computed by other experts than the chosen ones",
    needs="the weights of expert i for the id i",
    fix="check the order in which the experts are loaded, and the id or offset by which each is looked up",
)
def _wrong_expert(site: Site[Experts]) -> Iterator[Variant]:
    count = len(site.operation.experts)
    ids = np.arange(count)
    forms = {
        "the next one": (ids + 1) % count,
        "the previous one": (ids - 1) % count,
        "always expert 0": 0 * ids,
        "those of the first half, as with an id local to a rank": ids % max(count // 2, 1),
        "loaded in the order of their names (0, 1, 10, …)": np.array(sorted(ids, key=str)),
        "loaded in reverse": ids[::-1],
    }
    for form, targets in forms.items():
        if (targets != ids).any():
            yield Variant(_sending(targets.tolist()), form, {"form": form})
    by_rank = "expert i for the token's i-th choice"
    yield Variant(_on_weights(lambda weights: -np.sort(-weights, axis=-1)), by_rank, {"form": by_rank})
    if site.own and (found := match_experts(site.own, site.operation, site.store, site.run)):
        moved = [f"{'none' if to < 0 else to} for {index}" for index, to in enumerate(found) if to != index]
        yield Variant(_sending(found), ", ".join(moved[:4]) + ", …" * (len(moved) > 4), solved=True)


@fault(
    "routing.combining",
    Experts,
    does="The results of the chosen experts are not put together as they should be",
    needs=_SUM,
    fix="add every chosen expert's weighted result to the token's row; with expert parallelism, sum over the ranks",
)
def _combining(site: Site[Experts]) -> Iterator[Variant]:
    def only(key: Callable[[Array], Array]) -> Edit:
        return _on_weights(lambda weights: weights * largest(np.where(np.abs(weights) > 0, key(weights), -np.inf), 1))

    def on_input(inner: Operation, context: Context, values: Array, weights: Array, *rest: Array) -> Array:
        total = np.zeros_like(values)
        while is_used(weights).any():
            best = largest(np.abs(weights), 1) & is_used(weights)
            scaled = values * (weights * best).sum(axis=-1, keepdims=True)
            total, weights = total + inner.apply(context, scaled, best.astype(np.float32), *rest), weights * ~best
        return total

    count = len(site.operation.experts)
    ids = np.arange(count)
    forms = {
        "each overwrites the one before, so the highest id stays": only(lambda weights: ids),
        "only the best one counts": only(np.asarray),
        "each overwrites the one before, so the last choice stays": only(np.negative),
        "the second half of the experts is missing": _sending(np.where(ids < count // 2, ids, -1).tolist()),
        "the first half of the experts is missing": _sending(np.where(ids < count // 2, -1, ids).tolist()),
        "the last expert is missing": _sending([*range(count - 1), -1]),
        "expert 0 is missing": _sending([-1, *range(1, count)]),
        "the weights multiply the experts' inputs": chain(_on_weights(np.asarray), around(on_input)),
    }
    for form, edit in forms.items():
        yield Variant(edit, form, {"form": form})
