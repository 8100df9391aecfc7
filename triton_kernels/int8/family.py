"""Choose the tile, the splits and the chunks of a product on int8 tensor cores, if that is the faster way."""

from collections.abc import Iterator

from ...planner.dtypes import is_complex
from ...planner.rounding import ceil_div, round_up
from ...planner.steps.contraction import Contraction
from ...planner.target import Costs, int8_margin
from ...planner.text import show_bytes
from ..base.arguments import MOST_MODES
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, LoweringContext, Tile, Timed, by_time
from ..chunks import square_chunks
from ..gpu import SECTOR_BYTES, Gpu
from ..matmul.costs import within_shared_memory
from ..matmul.family import UNFOLDS
from ..product import MatrixProduct, product_of, product_or_reason
from ..views import INDEX_LIMIT
from .constants import MODULI
from .digits import DigitLaunches
from .moduli import ModuliLaunches

# None of these is measured. The first tile is the prototype's for half types, with as many bytes in a step.
_TILES = Tile(128, 256, 128, 8, 3), Tile(128, 128, 128, 8, 3)
_NARROW_SLOWDOWN = 1.15  # of the second tile, as among the half types' rates
_HELD_MODULI = (16, 8, 4)  # fewer take less scratch, but the operands are read again for each group
_CHUNK_COUNTS = (1, 2, 4, 16, 64, 256)  # that are tried until the scratch suffices
_LEAST_STEPS_IN_SPLIT = 4  # so that its pipeline fills
_FLOAT64_BYTES = 8
_LAUNCHES_IN_GROUP = 9  # of moduli: two conversions and a product, and twice as many for the corrections


def tiles_for(gpu: Gpu) -> list[Tile]:
    return [fitted for x in _TILES if (fitted := within_shared_memory(x, 1, 1, "int8", gpu))]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    return choices_against(context.gpu.target.native_seconds(context.contraction), context)


def choices_against(native_seconds: float, context: LoweringContext) -> list[KernelVerdict]:
    """Return the fastest choice that fits the scratch, or for tuning all that do."""
    step, target = context.contraction, context.gpu.target
    if isinstance(reason := product_or_reason(step), str):
        return [Excluded("int8", reason, is_obvious=True)]  # the matmul reports it too
    if any(map(step.overlaps, step.operands[:2])):
        return [Excluded("int8", UNFOLDS)]
    if len(step.extents) > MOST_MODES:
        return [Excluded("int8", f"takes at most {MOST_MODES} modes that cannot be merged")]
    margin = int8_margin(step)
    allowed = native_seconds / margin
    slower = Excluded("int8", f"is not estimated to be {margin} times as fast as the native product")
    if not context.tuning and target.int8_seconds(step) >= allowed:
        return [slower]
    timed = by_time(_fitting(context))
    if not timed:
        return [Excluded("int8", f"needs more scratch than {show_bytes(context.scratch)}")]
    if context.tuning:
        return [*timed]
    return [timed[0] if timed[0].seconds < allowed else slower]


def _fitting(context: LoweringContext) -> Iterator[Timed]:
    """Yield, for each number of moduli that are held at once, the choice with the fewest chunks."""
    whole, gpu = context.contraction, context.gpu
    left = list(_HELD_MODULI) if whole.compute == "float64" else [0]
    for count in _CHUNK_COUNTS:
        chunks = square_chunks(whole, count)
        step = chunks[0].contraction
        batch, m, n, k = _product_of(step).sizes(LaunchBuilder(step))
        if max(batch * m, batch * n, len(MODULI) * k) >= INDEX_LIMIT:  # offsets have 64 bits, but indices 32
            continue
        tile = min(tiles_for(gpu), key=lambda x: _padded(x, batch, m, n, gpu))
        tiles = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n)
        splits = max(1, min(gpu.multiprocessors // tiles, k // (_LEAST_STEPS_IN_SPLIT * tile.k)))
        for held in list(left):
            choice = Choice("int8", tile, splits, "moduli" if held else "digits", held_moduli=held)
            builder = LaunchBuilder(step)
            lower(builder, step, choice, gpu)
            if sum(builder.launch_list().scratch) <= context.scratch:
                choice = choice._replace(chunks=count)
                yield Timed(sum(costs(whole, choice, gpu)), choice)
                left = [x for x in left if x > held]  # fewer would only be slower
                break
        if not left:
            return


def _padded(tile: Tile, batch: int, m: int, n: int, gpu: Gpu) -> float:
    """Return the time of a product on a tile, in outputs of the widest one."""
    tiles = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n)
    slowdown = 1 if tile.n == _TILES[0].n else _NARROW_SLOWDOWN
    return round_up(tiles, gpu.multiprocessors) * tile.m * tile.n * slowdown


def costs(whole: Contraction, choice: Choice, gpu: Gpu) -> Costs:
    """Return the parts of a choice's time, which add up.

    To the planner's estimate they add the chunks, the groups of moduli, and tensors that lie batch first.
    """
    chunks = square_chunks(whole, choice.chunks)
    step, target = chunks[0].contraction, gpu.target
    more_groups = len(MODULI) // choice.held_moduli - 1 if choice.held_moduli else 0
    moved = more_groups * sum(map(step.bytes_of, step.operands[:2]))
    for tensor in (*step.operands[:2], step.output):
        modes = [mode for mode, stride in enumerate(tensor.strides) if stride and step.extents[mode] > 1]
        if min(modes, key=lambda mode: abs(tensor.strides[mode]), default=None) in step.groups.batch:
            passes = 1 if tensor is step.output or not choice.held_moduli else 3 + more_groups
            number_bytes = _FLOAT64_BYTES * (1 + is_complex(tensor.dtype)) if choice.held_moduli else 0
            moved += passes * step.size(modes) * (SECTOR_BYTES - number_bytes)
    arithmetic, memory, launch = target.int8_costs(step)
    memory += target.memory_seconds(moved)
    launch += _LAUNCHES_IN_GROUP * more_groups * target.launch_seconds
    return Costs(len(chunks) * arithmetic, len(chunks) * memory, len(chunks) * launch)


def _product_of(step: Contraction) -> MatrixProduct:
    """Return a step as a product whose columns have the output's fastest mode, unless the batch has."""
    product = product_of(step)
    assert product
    fastest = product.output.fastest_first([*product.rows.free, *product.columns.free])[:1]
    return product.swapped() if set(fastest) & set(product.rows.free) else product


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    launches = ModuliLaunches if choice.held_moduli else DigitLaunches
    launches(builder, _product_of(contraction), choice, gpu).add_all()
