"""Refit the cost models' constants to tests/data/measured, and score them on cases that are left out.

It needs no GPU, and changes no file. Each case is predicted by a fit to the other four fifths of the cases.
The shipped values are scored on the same cases, which flatters them, since they were set with all in view.
"""

import argparse
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

from .fit_data import Timing
from .fit_problems import (
    can_be_fitted,
    default_regrets,
    planner_problem,
    regrets,
    store_problem,
    tile_problems,
)
from .fit_search import Fit, errors, fit


def left_out(fits: Iterable[Fit]) -> dict[Timing, float]:
    return {row: seconds for x in fits for row, seconds in x.left_out().items()}


def shipped(fits: Iterable[Fit]) -> dict[Timing, float]:
    return {row: seconds for x in fits for row, seconds in x.shipped().items()}


def _print_constants(fits: Iterable[Fit]) -> None:
    print(f"{'Constant':34}{'Sizes':>6}{'Shipped':>10}{'Refitted':>10}  Over the folds")
    for x in fits:
        sizes = len({row.sizes for row in x.problem.rows})
        for name, value in x.values.items():
            line = f"{x.problem.title + ': ' + name:34}{sizes:6}{x.problem.shipped[name]:10.3g}"
            if x.is_determined(name):
                lowest, highest = x.spread(name)
                print(f"{line}{value:10.3g}  {lowest:.3g} to {highest:.3g}")
            else:
                print(f"{line}{'-':>10}  not determined")


def _print_factors(title: str, rows: Iterable[Timing], factors: Sequence[float]) -> None:
    worst, row = max(zip(factors, rows), key=lambda pair: pair[0])
    figures = f"{len(factors):6}{median(factors):8.2f}{geometric_mean(factors):8.2f}{worst:8.2f}"
    print(f"{title:34}{figures}  {row.case}, {row.step.compute}")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__).parse_args()
    planner, stores, problems = fit(planner_problem()), fit(store_problem()), tile_problems()
    tiles = [fit(problem) for problem in problems if can_be_fitted(problem)]
    _print_constants([planner, *tiles, stores])
    print(
        "\nTimed at too few sizes:", ", ".join(x.title for x in problems if x.rows and not can_be_fitted(x))
    )
    print("Never timed:", ", ".join(x.title for x in problems if not x.rows))

    columns = f"{'Count':>6}{'Median':>8}{'Geomean':>8}{'Worst':>8}"
    print(f"\n{'Factor by which a time is off':34}{columns}")
    for title, fits in (("planner", [planner]), ("tiles", tiles), ("stores", [stores])):
        for which, predicted in (("left out", left_out(fits)), ("shipped", shipped(fits))):
            _print_factors(f"{title}, {which}", predicted, errors(predicted))

    print(f"\n{'Picked time over the fastest':34}{columns}")
    for title, ratios in (
        ("among refitted tiles, left out", regrets(left_out(tiles))),
        ("among refitted tiles, shipped", regrets(shipped(tiles))),
        ("the default among all, shipped", default_regrets()),
    ):
        _print_factors(title, ratios, list(ratios.values()))


if __name__ == "__main__":
    main()
