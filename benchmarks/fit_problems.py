"""The constants that can be refitted. Each problem predicts with the product's own formulas."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.planner.target import H200, Target
from triton_einsum.triton_kernels.builder import LaunchBuilder
from triton_einsum.triton_kernels.choice import Choice
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.lowering import choose
from triton_einsum.triton_kernels.matmul import costs as tiles
from triton_einsum.triton_kernels.matmul.costs import STORE_WASTE, RatedTile, StoreWaste, store_penalty
from triton_einsum.triton_kernels.matmul.family import MatmulModel
from triton_einsum.triton_kernels.matmul.layout import orders_for
from triton_einsum.triton_kernels.product import product_of

from .fit_data import Timing, by_step, fastest, grouped, timings
from .fit_search import Problem, Values

GPU = HOPPER
LEAST_SIZES = 5  # a tile has three constants, and is refitted only if it was timed at so many sizes


class Table(NamedTuple):
    """One of the tables in `tiles.py`, and the rows that it is for."""

    name: str
    dtypes: tuple[str, ...]
    method: str
    start: float  # TFLOP/s from which a search starts: only the order of magnitude

    def rated(self) -> list[RatedTile]:
        return tiles.table_for(self.dtypes[0], self.method)

    def has(self, row: Timing) -> bool:
        return row.step.compute in self.dtypes and row.choice.method == self.method


TABLES = (
    Table("split3", ("float32",), "split3", 0.3),
    Table("float64", ("float64",), "native", 0.3),
    Table("half", ("float16", "bfloat16"), "native", 3),
)


def planner_problem() -> Problem:
    """The rates of `planner/target.py`, on each step's fastest time. None had planes or integers."""

    def predict(values: Values, rows: Sequence[Timing]) -> list[float]:
        target = Target(**values, planes_rate=0, blocked_rate=0, most_factors=0)
        return [target.step_seconds(*row.sizes, row.step.compute) for row in rows]

    fitted = ("bytes_per_second", "launch_seconds", "half_rate", "float32_rate", "float64_rate", "plain_rate")
    shipped = {name: getattr(H200, name) for name in fitted}
    start = dict.fromkeys(shipped, 1e13) | {"bytes_per_second": 1e12, "launch_seconds": 1e-5}
    return Problem("planner", [fastest(rows) for rows in by_step(timings())], predict, start, shipped)


class _Layout(NamedTuple):
    """What the model adds to a row's kernel. No constant that is refitted changes these."""

    model: MatmulModel
    method: str
    slowdown: float  # the factor for operands that are read in place
    other_seconds: float  # for packing, and for the launch itself, which choosing can leave out
    write_seconds: float  # of the output, were it contiguous; 0 for a split sum
    run_bytes: int  # that are stored together

    def seconds(self, rated: RatedTile, splits: int, waste: StoreWaste) -> float:
        stores = self.write_seconds * store_penalty(self.run_bytes, waste)
        return (
            self.slowdown * self.model.tile_seconds(rated, splits, self.method) + self.other_seconds + stores
        )


@cache
def _layout(row: Timing) -> _Layout:
    choice, builder, product = row.choice, LaunchBuilder(row.step), product_of(row.step)
    assert product is not None
    product = product.swapped() if choice.swap else product
    model = MatmulModel(builder, product, GPU, row.step.scratch_limit, choice.swap)
    orders = orders_for(builder, product, choice)
    # No measured operand is cast or scaled, so a penalty does not depend on the kernel's seconds.
    penalties = [model.load_penalty(i, orders, choice, row.seconds) for i in (0, 1) if not choice.pack[i]]
    packing = [model.pack_seconds(i, choice.method) for i in (0, 1) if choice.pack[i]]
    return _Layout(
        model,
        choice.method,
        slowdown=1 + sum(penalties),
        other_seconds=H200.launch_seconds + sum(packing),
        write_seconds=H200.memory_seconds(model.output_bytes) if choice.splits == 1 else 0,
        run_bytes=model.stored_run_bytes(orders, choice.tile),
    )


def _best_layouts(table: Table) -> list[Timing]:
    """For each step, tile and split, the fastest packing: the penalties of the others are not refitted."""
    rows = [row for row in timings() if table.has(row)]
    alike = grouped(rows, lambda x: (x.case, x.step.compute, x.choice.tile, x.choice.splits))
    return [fastest(group) for group in alike.values()]


def tile_problems() -> list[Problem]:
    """One for each rated tile, even if it has no rows."""
    problems = []
    for table in TABLES:
        by_tile = grouped(_best_layouts(table), lambda x: x.choice.tile)
        problems += [_tile_problem(table, rated, by_tile.get(rated.tile, [])) for rated in table.rated()]
    return problems


def can_be_fitted(problem: Problem) -> bool:
    return len({row.sizes for row in problem.rows}) >= LEAST_SIZES


def _tile_problem(table: Table, shipped: RatedTile, timed: list[Timing]) -> Problem:
    tile = shipped.tile

    def predict(values: Values, rows: Sequence[Timing]) -> list[float]:
        alone = min(values["alone"], values["full"])  # one block cannot outrun a full multiprocessor
        rated = RatedTile(tile, values["full"], alone, values["ramp"])
        return [_layout(row).seconds(rated, row.choice.splits, STORE_WASTE) for row in rows]

    start = {"full": table.start, "alone": table.start, "ramp": tile.k}
    values = {"full": shipped.full, "alone": shipped.alone, "ramp": shipped.ramp}
    return Problem(f"{table.name} {tile.m}x{tile.n}x{tile.k}", timed, predict, start, values)


def store_problem() -> Problem:
    """`STORE_WASTE`, on unsplit products whose output is at least a third of their traffic.

    The tiles keep their shipped rates. The runs are those of today's order of modes: the prototype ordered
    them by a similar rule, but its runs were not recorded.
    """
    rated_for = {}
    for table in TABLES:
        for row in _best_layouts(table):
            model = _layout(row).model
            if row.choice.splits == 1 and 3 * model.output_bytes >= row.step.traffic:
                for rated in tiles.rated_tiles(row.step.compute, table.method, model.n, model.k):
                    if rated.tile == row.choice.tile:
                        rated_for[row] = rated

    def predict(values: Values, rows: Sequence[Timing]) -> list[float]:
        return [_layout(row).seconds(rated_for[row], 1, StoreWaste(**values)) for row in rows]

    start: Values = dict.fromkeys(StoreWaste._fields, 32)  # a sector
    return Problem("stores", list(rated_for), predict, start, STORE_WASTE._asdict())


def regrets(predicted: dict[Timing, float]) -> dict[Timing, float]:
    """For each step with several rows, the one predicted to be fastest, and its time over the fastest's."""
    found = {}
    for rows in by_step(predicted):
        if len(rows) > 1:
            picked = min(rows, key=predicted.__getitem__)
            found[picked] = picked.seconds / fastest(rows).seconds
    return found


def default_regrets() -> dict[Timing, float]:
    """The time of each step's default tile over the fastest of all that was timed, in any packing.

    A step counts if its default was timed: the same kernel and tile, and for a matmul the same operand on the
    left, and a split sum if it has one.
    """
    found = {}
    for rows in by_step(timings()):
        step = rows[0].step
        default = choose(step, GPU, DEFAULT_KERNELS, step.scratch_limit)
        if alike := [row for row in rows if _stands_for(row.choice, default)]:
            found[fastest(alike)] = fastest(alike).seconds / fastest(rows).seconds
    return found


def _stands_for(timed: Choice, default: Choice) -> bool:
    if timed.kernel != default.kernel or timed.tile[:3] != default.tile[:3]:  # its sides
        return False
    if default.kernel != "matmul":
        return True
    return timed.swap == default.swap and (timed.splits > 1 or default.splits == 1)
