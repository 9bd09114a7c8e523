"""Works through the failing nodes of a trace until each is explained or given up on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff.analysis.causes.case import Case
from layerdiff.analysis.causes.search import Search
from layerdiff.analysis.causes.suspect import State, Suspect, changes_of
from layerdiff.analysis.causes.ties import Explanation, explain
from layerdiff.analysis.causes.trial import Deadline, OutOfTime, row_squares
from layerdiff.analysis.hidden_rounding import HiddenRounding
from layerdiff.analysis.judge import LINE_LIMIT, SETTLED_LIMIT, Comparison
from layerdiff.analysis.other_weights import refuse_other_weights
from layerdiff.analysis.replay import Replay
from layerdiff.graph.node import Graph, Node
from layerdiff.graph.operations import Linear
from layerdiff.numerics.precision import Precision
from layerdiff.progress import Progress

NEAR_LIMIT = 0.6
"""Nodes with a greater excess are judged again when more rounding is allowed."""
_SEARCHES_FOR_A_ROLE = 2
_PARTIAL = 4.0  # the factor by which a partial cause must lower the mean square


@dataclass
class Solved:
    """One fault, with the nodes that it was confirmed in."""

    explanation: Explanation
    target: str
    before: Comparison
    after: Comparison
    effects: dict[str, float]
    companions: State
    """The other faults that the target needs."""
    changed: set[str] = field(default_factory=set)
    unseen: set[str] = field(default_factory=set)
    """Changed nodes in which it is too small to show either way."""

    @property
    def suspect(self) -> Suspect:
        return self.explanation.suspect


@dataclass
class Unsolved:
    """A node for which the search found nothing, or only a part."""

    partial: State
    error: float
    """What is left under the partial causes."""
    effects: dict[str, float]


class Investigation:
    def __init__(
        self,
        replay: Replay,
        results: dict[str, Comparison],
        hidden: HiddenRounding,
        deadline: Deadline,
        progress: Progress,
    ) -> None:
        self.model: Graph = replay.graph
        self.replay = replay
        """With the faults found so far."""
        self.first_results, self.results = results, dict(results)
        self.failures: dict[str, Comparison] = {}
        """How nodes compared before their fault was applied."""
        self.solved: list[Solved] = []
        self.unsolved: dict[str, Unsolved] = {}
        self.out_of_time = False
        self.hidden, self._deadline, self._progress = hidden, deadline, progress

    @property
    def reference(self) -> Replay:
        """The right graph, at the precision found so far."""
        return replace(self.replay, graph=self.model)

    @property
    def failing(self) -> list[str]:
        return [name for name, result in self.results.items() if result.fails]

    @property
    def downstream(self) -> set[str]:
        """Nodes that read uncaptured parts of a failing node, and so cannot be judged."""
        return set(self.replay.affected(self.failing, from_before=True))

    @property
    def unexplained(self) -> list[str]:
        downstream = self.downstream
        return [name for name in self.failing if name not in downstream]

    def run(self) -> None:
        self._work_through()
        if self.unexplained and self.hidden.put_off and not self.hidden.takes_faint:
            self.hidden.takes_faint = True
            self._work_through()
            self.out_of_time &= bool(self.unexplained)

    def _work_through(self) -> None:
        self._allow_hidden_rounding()
        try:
            while target := self._next_target():
                self._progress(f"Looking for the cause at {target}", min(self._deadline.spent, 1))
                self._investigate(target)
        except OutOfTime:
            self.out_of_time = True

    def _allow_hidden_rounding(self, case: Case | None = None, state: State = ()) -> bool:
        """Loosen the precision where the errors carry the pattern of some harmless rounding."""
        replay = self.replay.edited(case.wide.changes(state)) if case else self.replay
        errors = {case.target: case.measure(state)} if case else {name: self.results[name] for name in self.unexplained}
        precision = self.hidden.find(replay, errors, case.wide.rows if case else None)
        if precision == self.replay.precision:
            return False
        self.loosen(precision)
        self.unsolved.clear()
        self._allow_hidden_rounding()
        return True

    def loosen(self, precision: Precision) -> None:
        self.replay = replace(self.replay, precision=precision)
        self.results |= self.replay.judge(name for name, each in self.results.items() if each.excess > NEAR_LIMIT)

    def _next_target(self) -> str | None:
        """The first role that is still open, in the layer where it shows best."""
        unexplained = self.unexplained
        for name in unexplained:
            role = self.model[name].role
            same = [each for each in unexplained if self.model[each].role == role]
            tried = [each for each in same if each in self.unsolved]
            if name in self.unsolved or len(tried) >= _SEARCHES_FOR_A_ROLE + (len(same) == 3):
                continue
            if tried or not np.isfinite(self.results[name].error):
                return name
            return max(same, key=lambda each: self.results[each].ratio * np.isfinite(self.results[each].error))
        return None

    def _foci(self, target: str) -> Iterator[Sequence[str]]:
        """The parts of the target's region to look in, the smallest first."""
        region, channels = self.replay.region(target), self.results[target].channel_ratios
        # A product spreads any error in its input over all its columns.
        confined = np.quantile(channels, 0.1) < SETTLED_LIMIT and channels.max() > 5 * LINE_LIMIT
        if confined and len(region) > 1 and isinstance(self.model[target].operation, Linear):
            yield [target]
        # Where earlier layers were captured in part and agreed, the last layer's worth of nodes is enough.
        if any(name in self.replay.observed for name in region[:-1]):
            recent: list[str] = []
            for name in reversed(region):
                if any(self.model[name].role == self.model[each].role for each in recent):
                    break
                recent.insert(0, name)
            if len(recent) < len(region):
                yield recent
        yield region

    def _investigate(self, target: str) -> None:
        hints = list({each.suspect.key: each.suspect for each in self.solved if not each.explanation.tied}.values())
        for focus in self._foci(target):
            case = Case(self.replay, self.model, target, self.results, focus, self._deadline)
            search = Search(case)
            witnesses = self._witnesses(case)
            try:
                state = search.run(hints)
                explanations = explain(search, state, witnesses, hints) if state else []
            except OutOfTime:
                self.unsolved[target] = self._partial(search)
                raise
            if state:
                if explanations and not any(each.vague for each in explanations) and self._accept(search, explanations):
                    return
            elif any(self._allow_hidden_rounding(case, each) for each in dict.fromkeys([search.best, ()])):
                return
        refuse_other_weights(case)
        self.unsolved[target] = self._partial(search) if not state else Unsolved((), np.nan, {})

    def _witnesses(self, case: Case) -> list[str]:
        """The same node in other layers: where it shows best or, if all those depend on the target, the nearest."""
        peers = [] if case.deep else self.model.by_role[self.model[case.target].role]
        same = [name for name in self.failing if name in peers and name != case.target]
        independent = set(same) - self.downstream
        return sorted(independent, key=lambda name: -self.results[name].ratio)[:3] or same[:1]

    def _partial(self, search: Search) -> Unsolved:
        """Measured even after the deadline: it is all that the search has to show."""
        state: State = ()
        for suspect in search.best:
            search.case.wide.deadline = Deadline.after(np.inf)
            before, after = row_squares(search.case.wide.errors([state, (*state, suspect)])).mean(axis=1)
            if after > before / _PARTIAL or (suspect.family and search.case.measure((*state, suspect)).error > 0.5):
                break
            state = (*state, suspect)
        return Unsolved(state, search.case.measure(state).error if state else np.nan, search.effects)

    def _accept(self, search: Search, explanations: list[Explanation]) -> bool:
        """Apply the faults where they were found, then in every other layer in which they hold."""
        case, target = search.case, search.case.target
        state = tuple(each.suspect for each in explanations)
        changes = changes_of(state, self.replay.graph, set(case.focus))
        replay = self.replay.edited(changes)
        results = replay.judge(replay.affected(changes))
        if results.get(target, case.failure).fails:
            return False
        found = []
        for explanation in explanations:
            companions = tuple(each for each in state if each is not explanation.suspect)
            solved = Solved(explanation, target, case.failure, results[target], search.effects, companions)
            solved.changed = set(changes_of([explanation.suspect], self.replay.graph, set(case.focus)))
            found.append(solved)
        self._commit(replay, results)
        self.solved += found
        if not case.deep:
            # With cut rows, a later layer shows nothing until every fault is applied in it.
            if self.downstream and len(self.solved) > len(found):
                self._extend(self.solved)
            self._extend(found)
        return True

    def _commit(self, replay: Replay, results: dict[str, Comparison]) -> None:
        for name in results.keys() - self.failures.keys():
            if self.results[name].fails:
                self.failures[name] = self.results[name]
        self.replay = replay
        self.results |= results
        self.unsolved = {name: each for name, each in self.unsolved.items() if self.results[name].fails}

    def _extend(self, faults: list[Solved]) -> None:
        def changes_in(layers: set[int]) -> tuple[dict[str, Node], list[set[str]]]:
            graph, changes, each_changed = self.replay.graph, dict[str, Node](), []
            for solved in faults:
                done = {
                    name for each in self.solved if each.suspect.fault is solved.suspect.fault for name in each.changed
                }
                names = {node.name for node in graph if node.layer in layers} - done
                own = changes_of([solved.suspect], graph.edited(changes), names)
                changes |= own
                each_changed.append(set(own))
            return changes, each_changed

        layers = set(range(self.model.layers))
        changes, each_changed = changes_in(layers)
        if not changes:
            return
        replay = self.replay.edited(changes)
        results = replay.judge(replay.affected(changes))
        downstream, unseen = self.downstream, set()
        for layer in sorted(layers):
            nodes = replay.frontier(name for name in changes if self.model[name].layer == layer)
            before, after = (
                np.array([each[name].ratio for name in nodes if name in results]) for each in (self.results, results)
            )
            if any(results[name].fails for name in nodes if name in results) or (after > 1.15 * before + 0.05).any():
                layers.discard(layer)
            elif not (after < before / 1.15 - 0.05).any() and downstream.isdisjoint(nodes):
                unseen.add(layer)
        if len(layers) < self.model.layers:
            dropped = [name for name in changes if self.model[name].layer not in layers]
            changes, each_changed = changes_in(layers)
            replay = self.replay.edited(changes)
            kept, stale = set(replay.affected(changes)), set(replay.affected(dropped))
            results = {name: each for name, each in results.items() if name in kept} | replay.judge(kept & stale)
        self._commit(replay, results)
        for solved, changed in zip(faults, each_changed, strict=True):
            solved.changed |= changed
            solved.unseen |= {name for name in changed if self.model[name].layer in unseen}
