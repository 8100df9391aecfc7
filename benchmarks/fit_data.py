"""The prototype's times on an H200, each with the step that was timed."""

import csv
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple, TypeVar

from triton_einsum.planner.steps.contraction import Contraction, Strided, dense_strides
from triton_einsum.triton_kernels.choice import Choice, Tile

from .cases import Case, cases_of
from .common import ROOT

FOLDS = 5
_KERNELS = {"contract": "matmul", "multiply_sum": "multiply_sum"}  # by their names in the files

Key = TypeVar("Key", bound=Hashable)
Sizes = tuple[int, int, int, int]  # the batch, the longer free group, the shorter one, and the sum


class Timing(NamedTuple):
    """One row of tests/data/measured."""

    case: str  # its name in the suites
    step: Contraction
    choice: Choice  # what ran. A multiply_sum's split was not recorded, and reads as 1
    seconds: float
    sizes: Sizes
    fold: int  # which part of the data it is left out with


@cache
def timings() -> list[Timing]:
    """Every time of a pairwise step that is in the suites, with its extents compiled in as constants.

    Cases of equal sizes differ only in layout or dtype, and would give each other away. So they share a fold.
    """
    cases = {case.name: case for case in cases_of()}
    found = []
    for path in sorted((ROOT / "tests/data/measured").glob("*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            known = row["case"] in cases and row["kernel"] in _KERNELS
            if known and row["us"] and row["constant_extents"] == "1":
                step = _step(cases[row["case"]], row["dtype"])
                batch, m, n, k = map(step.size, step.groups)
                sizes = batch, max(m, n), min(m, n), k
                found.append(Timing(row["case"], step, _choice(row), float(row["us"]) * 1e-6, sizes, fold=0))
    folds = {sizes: i % FOLDS for i, sizes in enumerate(sorted({x.sizes for x in found}))}
    return [x._replace(fold=folds[x.sizes]) for x in found]


def grouped(rows: Iterable[Timing], key: Callable[[Timing], Key]) -> dict[Key, list[Timing]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def by_step(rows: Iterable[Timing]) -> list[list[Timing]]:
    """Grouped by case and dtype."""
    return list(grouped(rows, lambda x: (x.case, x.step.compute)).values())


def fastest(rows: Iterable[Timing]) -> Timing:
    return min(rows, key=lambda x: x.seconds)


def _step(case: Case, dtype: str) -> Contraction:
    """With every tensor in C order."""
    extents = case.extents

    def strided(term: str, shape: tuple[int, ...]) -> Strided:
        strides = dict.fromkeys(extents, 0)
        for axis, stride in dense_strides(shape, reversed(range(len(shape)))).items():
            if shape[axis] > 1:
                strides[term[axis]] += stride
        return Strided(dtype, tuple(strides.values()))

    result = case.equation.partition("->")[2]
    operands = tuple(map(strided, case.terms, case.shapes))
    output = strided(result, tuple(extents[label] for label in result))
    return Contraction(tuple(extents.values()), operands, output, dtype).merged()


def _choice(row: dict[str, str]) -> Choice:
    kernel = _KERNELS[row["kernel"]]
    sides = [int(side) for side in row["tile"].split("x")]
    m, n, k = sides if kernel == "matmul" else (sides[0], 1, sides[1])
    return Choice(
        kernel,
        Tile(m, n, k, int(row["warps"]), int(row["stages"] or 1)),
        splits=int(row["split"] or 1),
        method=row["precision"],
        swap=row["swap"] == "1",
        pack=("a" in row["pack"], "b" in row["pack"]),
    )
