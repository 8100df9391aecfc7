"""Choose a fused product's tile, split and packing by heuristics. None of them is measured on a GPU."""

from collections.abc import Iterator
from itertools import product

from ...planner.dtypes import HALF_TYPES, itemsize
from ...planner.fusion.costs import instructions
from ...planner.fusion.forms import TileForm
from ...planner.rounding import ceil_div, power_of_two
from ...planner.steps.contraction import Contraction
from ...planner.steps.parts import separate_parts
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, LoweringContext, Tile, unestimated
from ..gpu import LEAST_DOT_SIDE, WARP, Gpu
from ..matmul.layout import COLUMNS, ROWS
from ..modes import size_of
from ..reduce.family import SUM_BLOCK
from .launches import GUARD_SPLITS, TileLaunches
from .layout import TileLayout, method_for
from .leaves import kernel_form

_MOST_REGISTERS = 192  # of a thread, for its tiles and accumulators. Addresses and operands take the rest
_SPARE_SHARED_BYTES = 1024  # a margin for what Triton keeps there beside the tiles
_HELD_BYTES = 512  # of a row's terms, up to which a block keeps its rows' operand through all its steps
_HELD_TERMS = 128  # and in float64 it keeps this many, which is a head of attention
_HELD_IEEE_TERMS = 64  # FFMA's loop is unrolled, and with more terms ptxas spills kilobytes for each thread
_IEEE_OUTER_AREA = 4096  # of a wide second product's result on FFMA. A larger one spills
_STEP_BYTES = 128  # of a row's terms in each step of a longer sum, as the matmul's tiles have
_SHORT_SUM = 512  # terms, up to which an epilogue's stores take as long as its product
_FILLING_BLOCKS = 2  # for each multiprocessor, on tensor cores
_PLAIN_FILLING_BLOCKS = 16  # without them, blocks are small, and many waves hide the last one's gaps
_CHEAP_PARTIAL_BYTES = 8 << 20  # of all splits, which stay in the cache until they are combined
_LEAST_STEPS_IN_SPLIT = 4  # so that its pipeline fills
_APART_MARGIN = 2  # since parts that run apart do so in blocks, whose products are smaller
_MOST_PLAIN_LENGTH = 1200  # machine instructions for one step of a thread; compiling takes time for each


def _layout_of(builder: LaunchBuilder, step: Contraction) -> TileLayout | None:
    formulas, form = kernel_form(step)
    return TileLayout(builder, formulas, form) if isinstance(form, TileForm) else None


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for a fused step that has a `TileForm`, the default first."""
    step, gpu = context.contraction, context.gpu
    layout = _layout_of(LaunchBuilder(step), step)
    if layout is None:
        return [Excluded("fused", "has no kernel for this slice's parts")]
    computes = {x.compute for x in layout.matrices()}
    if "float64" in computes and not gpu.float64_dot:
        release = ".".join(map(str, gpu.model.float64_dot_since))
        return [Excluded("fused", f"needs Triton {release} or later for float64 on sm_{gpu.capability}")]
    if "float64" in computes and _is_faster_on_int8(step, gpu):
        return [
            Excluded("fused", "is estimated to be slower than its parts, with float64 on int8 tensor cores")
        ]
    method = "tf32" if context.options.precision == "fast" else "split3" if gpu.fast_tf32 else "ieee"
    method = method if "float32" in computes else "native" if computes else ""
    tiles = list(dict.fromkeys(_dot_tiles(layout, method, gpu) if computes else _plain_tiles(layout)))
    found = [choice for tile in tiles if (choice := _choice_for(layout, tile, method, context))]
    if not found:
        return [Excluded("fused", "has no tile that fits the shared memory, the registers and the scratch")]
    return unestimated(found if context.tuning else found[:1])


def _is_faster_on_int8(step: Contraction, gpu: Gpu) -> bool:
    parts = [x.contraction for x in separate_parts(step)]
    native = sum(gpu.target.native_seconds(x) for x in parts if x.is_product and x.summed)
    return _APART_MARGIN * sum(map(gpu.target.contraction_seconds, parts)) < native


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    layout = _layout_of(builder, contraction)
    assert layout
    TileLaunches(layout, choice, gpu).add_all()


def _choice_for(layout: TileLayout, tile: Tile, method: str, context: LoweringContext) -> Choice | None:
    """Return a tile with the splits that fill the GPU, and the packing that the scratch has room for."""
    rows, steps = (ceil_div(size_of(x), n) for x, n in ((layout.rows, tile.m), (layout.columns, tile.n)))
    blocks, matrices = size_of(layout.batch) * rows, layout.matrices()
    room = context.scratch - sum(layout.packed_bytes(x, method) for x in matrices if layout.must_pack(x))
    flag_bytes = itemsize("int32") * blocks * (method == "split3")
    splits = 1
    if layout.form.totals:
        if context.contraction.counters:
            room -= itemsize("float32") * (GUARD_SPLITS + 1) * len(context.contraction.operands)
        filling = context.gpu.multiprocessors * (_FILLING_BLOCKS if matrices else _PLAIN_FILLING_BLOCKS)
        each = layout.partial_bytes() + flag_bytes
        # Without tensor cores, short shares also spare a float32 sum its accumulators in float64.
        shortening = min(ceil_div(steps, 2 * SUM_BLOCK), _CHEAP_PARTIAL_BYTES // each)
        wanted = filling // blocks if matrices else max(ceil_div(filling, blocks), shortening)
        splits = max(1, min(wanted, steps // _LEAST_STEPS_IN_SPLIT, room // 2 // each))
        splits = ceil_div(steps, ceil_div(steps, splits))  # so that none is empty
        room -= splits * (each if layout.is_combined(splits) else flag_bytes)
    else:
        room -= steps * flag_bytes
    if room < 0:
        return None
    pack = [False, False]
    for side in (COLUMNS, ROWS):
        poor = [
            x
            for x in matrices
            if x.side == side and layout.should_pack(x, method, tile) and not layout.must_pack(x)
        ]
        needed = sum(layout.packed_bytes(x, method) for x in poor)
        if side == ROWS and size_of(layout.columns) > tile.n:
            needed += sum(
                layout.builder.bytes_of(x) for loop in layout.loops for x in layout.strided_rows(loop)
            )
        if 0 < needed <= room:
            pack[side], room = True, room - needed
    return Choice("fused", tile, splits, method, pack=(pack[ROWS], pack[COLUMNS]))


def _dot_tiles(layout: TileLayout, method: str, gpu: Gpu) -> Iterator[Tile]:
    """Yield the tiles that fit the registers and the shared memory, the largest first."""
    form, matrices = layout.form, layout.matrices()
    size = max(itemsize(x.compute) for x in matrices)
    longest = max((layout.builder.size(x.summed) for x in layout.dots), default=LEAST_DOT_SIDE)
    depth = max(LEAST_DOT_SIDE, power_of_two(longest))
    most_held = _HELD_IEEE_TERMS if method == "ieee" else max(_HELD_TERMS, _HELD_BYTES // size)
    if not form.totals or depth > most_held:
        depth = min(depth, _STEP_BYTES // size)
    rows, columns = (max(LEAST_DOT_SIDE, power_of_two(size_of(x))) for x in (layout.rows, layout.columns))
    is_wide = size == 2 and not form.totals and longest > _SHORT_SUM
    shapes = [(128, 256, 8)] * is_wide + [
        (128, 128, 8),
        (128, 64, 8),
        (64, 64, 4),
        (128, 32, 8),
        (64, 32, 4),
        (64, 16, 4),
        (32, 32, 4),
        (32, 16, 4),
        (16, 16, 4),
    ]
    blocks = size_of(layout.batch) * (1 if form.totals else ceil_div(size_of(layout.columns), 128))
    # Keeping the rows' operand is worth a narrower tile, but not a shorter one.
    depths = dict.fromkeys([depth, min(depth, _STEP_BYTES // size), LEAST_DOT_SIDE])
    outer = size_of(layout.outer)
    is_crowded = size == 8 and outer > 64  # a taller tile of float64 would spill
    tallest = 32 if is_crowded else 128
    if method == "ieee" and outer > 64:
        tallest = max(LEAST_DOT_SIDE, _IEEE_OUTER_AREA // power_of_two(outer))
    for height in (x for x in (128, 64, 32, 16) if x <= tallest):
        is_idle = height > 64 and blocks * ceil_div(rows, height) < gpu.multiprocessors > columns // 128
        for k, (m, n, warps) in product(depths, shapes) if height <= rows and not is_idle else ():
            steps = ceil_div(longest, k) if longest > k or not form.totals else ceil_div(columns, n)
            tile = Tile(m, min(n, columns), k, warps, _stages(steps))
            tile = tile._replace(stages=min(2, tile.stages)) if is_crowded else tile  # so that two blocks fit
            fits = _shared_bytes(layout, tile, method) <= gpu.shared_bytes
            if m == height and fits and _registers(layout, tile, method, gpu) <= _MOST_REGISTERS:
                yield tile


def _stages(steps: int) -> int:
    """Return the depth of the pipeline for a loop. A short one would mostly fetch past its end."""
    return 1 if steps == 1 else 2 if steps <= _LEAST_STEPS_IN_SPLIT else 3


def _registers(layout: TileLayout, tile: Tile, method: str, gpu: Gpu) -> int:
    """Return about how many registers a thread needs for its parts of the tiles and of the accumulators."""
    outer = max(LEAST_DOT_SIDE, power_of_two(size_of(layout.outer)))
    words = tile.m * tile.n * len(layout.loops)
    for dot in layout.dots:
        own, width = method_for(dot.compute, method), 2 if dot.compute == "float64" else 1
        is_one_step = layout.builder.size(dot.summed) <= tile.k
        words += width * tile.m * tile.n * (2 if own == "split3" and not is_one_step else 1)
        is_held = layout.form.totals and is_one_step
        if own == "split3" and not gpu.model.shared_operands:
            words += 2 * (tile.m + tile.n) * tile.k  # both parts of both operands
        # The left operand is in registers too, unless its split parts stay in shared memory.
        elif own == "ieee" or dot.compute == "float64" or (own == "split3" and not is_held):
            words += (4 if own == "ieee" else 2 if own == "split3" else width) * tile.m * min(tile.k, 32)
    for total in (x for x in layout.form.totals if x.matrix):
        own, width = method_for(total.compute, method), 2 if total.compute == "float64" else 1
        words += width * tile.m * outer * (2 if own == "split3" else 1)
        words += tile.m * tile.n // 2 if total.compute in HALF_TYPES else 2 * tile.m * tile.n
    # A tile has one more value in flight as the code runs.
    return (words + (0 if layout.form.outer else tile.m * tile.n // 2)) // (tile.warps * WARP)


def _shared_bytes(layout: TileLayout, tile: Tile, method: str) -> int:
    """Return the shared memory of a block with two stages. The compiler drops a third that does not fit."""
    total = _SPARE_SHARED_BYTES
    for matrix in layout.matrices():
        terms, size = (
            power_of_two(size_of(matrix.terms)),
            max(itemsize(matrix.compute), itemsize(matrix.tensor.dtype)),
        )
        if matrix.free is layout.outer:
            area, is_held = tile.n * max(LEAST_DOT_SIDE, power_of_two(size_of(layout.outer))), False
        else:
            area = (tile.m, tile.n)[matrix.side] * min(tile.k, max(LEAST_DOT_SIDE, terms))
            is_held = terms <= tile.k and (matrix.side == ROWS or not layout.form.totals)
        is_split = method_for(matrix.compute, method) == "split3"
        total += (
            size
            * area
            * ((2 if is_split else 1) if is_held else 3 if is_split and matrix.side == COLUMNS else 2)
        )
    return total


def _plain_tiles(layout: TileLayout) -> Iterator[Tile]:
    """Yield tiles in which each thread has a few whole rows, so that a reduction stays within it."""
    formulas, form = layout.formulas, layout.form
    length = instructions(formulas[x] for x in formulas.needed(*form.at_tile)) * max(1, len(form.totals))
    rows, columns = (power_of_two(size_of(x)) for x in (layout.rows, layout.columns))
    area = 32 if 32 * length <= _MOST_PLAIN_LENGTH else 16 if 16 * length <= _MOST_PLAIN_LENGTH else 8
    if layout.loops and 2 * area * length <= _MOST_PLAIN_LENGTH:
        area *= 2  # each term loads a row and a column
    threads = 4 * WARP
    for height in (4, 2, 1) if form.totals else ():
        if rows >= height * threads:
            yield Tile(height * threads, min(columns, area // height), 1, 4)
    across = min(columns, max(64, area * threads // rows))
    yield Tile(min(rows, area * threads // across), across, 1, 4)
