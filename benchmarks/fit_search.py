"""Fit a few positive constants to measured times, and predict each time from a fit that did not see it."""

from collections.abc import Callable, Sequence
from itertools import combinations, product
from math import exp, log
from statistics import fmean
from typing import NamedTuple

from .fit_data import Timing

Values = dict[str, float]  # constants, by name

_STEPS = (2, 1.4, 1.2, 1.1, 1.04, 1.015)  # factors by which the search moves a constant, coarse to fine
_LEAST_GAIN = 1e-4  # in the loss, for a move to be made: so a constant that hardly matters stays put
_PROBE = 1.5  # a constant is determined if it is known to within this factor
_LEAST_LOSS = 1e-3  # that a change by that factor must add


class Problem(NamedTuple):
    """Constants, and the times that they should explain."""

    title: str
    rows: Sequence[Timing]
    predict: Callable[[Values, Sequence[Timing]], list[float]]  # seconds, for some of the rows
    start: Values  # never the shipped values, which would carry every case into every fit
    shipped: Values


class Fit(NamedTuple):
    problem: Problem
    values: Values  # from all rows
    by_fold: dict[int, Values]  # each from the rows outside that fold

    def left_out(self) -> dict[Timing, float]:
        """Each row's seconds, by the fit that did not see its case."""
        seconds: dict[Timing, float] = {}
        for fold, values in self.by_fold.items():
            rows = [row for row in self.problem.rows if row.fold == fold]
            seconds.update(zip(rows, self.problem.predict(values, rows)))
        return seconds

    def shipped(self) -> dict[Timing, float]:
        """Each row's seconds by the shipped values, which were set with all of the cases in view."""
        problem = self.problem
        return dict(zip(problem.rows, problem.predict(problem.shipped, problem.rows)))

    def spread(self, name: str) -> tuple[float, float]:
        """A constant's least and greatest value over the folds."""
        seen = [values[name] for values in self.by_fold.values()]
        return min(seen), max(seen)

    def is_determined(self, name: str) -> bool:
        """Whether the folds agree on it, and moving it either way hurts, even with the others fitted anew."""
        lowest, highest = self.spread(name)
        if highest > _PROBE * lowest:
            return False
        problem, value = self.problem, self.values[name]
        least = _loss(problem, self.values, problem.rows) + _LEAST_LOSS
        others = [other for other in self.values if other != name]
        for probe in (value * _PROBE, value / _PROBE):
            refitted = _search(problem, problem.rows, self.values | {name: probe}, others)
            if _loss(problem, refitted, problem.rows) < least:
                return False
        return True


def fit(problem: Problem) -> Fit:
    def fitted_to(rows: Sequence[Timing]) -> Values:
        return _search(problem, rows, problem.start, list(problem.start))

    folds = sorted({row.fold for row in problem.rows})
    by_fold = {fold: fitted_to([row for row in problem.rows if row.fold != fold]) for fold in folds}
    return Fit(problem, fitted_to(problem.rows), by_fold)


def errors(predicted: dict[Timing, float]) -> list[float]:
    """The factor by which each prediction is off, either way: 1 is exact."""
    return [exp(abs(log(seconds / row.seconds))) for row, seconds in predicted.items()]


def _loss(problem: Problem, values: Values, rows: Sequence[Timing]) -> float:
    """The mean of the errors' logarithms. Squares would follow the few cases that no values explain."""
    predicted = problem.predict(values, rows)
    return fmean([abs(log(seconds / row.seconds)) for row, seconds in zip(rows, predicted)])


def _search(problem: Problem, rows: Sequence[Timing], start: Values, names: Sequence[str]) -> Values:
    """Move the named constants while that helps, and then take smaller steps.

    Two also move together, since one can make up for another: a higher rate for a longer ramp.
    """
    groups = [*combinations(names, 1), *combinations(names, 2)]
    best, least = start, _loss(problem, start, rows)
    for step in _STEPS:
        improved = True
        while improved:
            improved = False
            for group, factor in product(groups, (step, 1 / step)):
                moved = best | {name: best[name] * factor for name in group}
                loss = _loss(problem, moved, rows)
                if loss < least - _LEAST_GAIN:
                    best, least, improved = moved, loss, True
    return best
