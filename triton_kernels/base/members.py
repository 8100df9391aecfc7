"""List the generic kernels, by lowering one sample step to each of them."""

from collections.abc import Iterator

from ...planner.dtypes import HALF_TYPES, accumulator, double, real
from ...planner.options import KernelOptions
from ...planner.steps.contraction import Contraction, Strided
from ...planner.target import int8_margin
from ..builder import LaunchBuilder
from ..choice import Choice
from ..families import family_of
from ..gpu import Gpu
from ..int8.constants import MODULI
from ..int8.family import tiles_for as int8_tiles
from ..launch import Launch
from ..tiny.family import launch_of, tiny_dtypes
from .arguments import FEW_MODES
from .copy import COPY
from .product import method_for, planes_tile, tiles_for
from .sum import ALONG


def generic_kernels(dtype: str, gpu: Gpu, options: KernelOptions) -> list[Launch]:
    """Return the generic variants that an einsum with a result of this dtype may launch.

    The list holds whatever the operands' dtypes are.
    """
    variants = dict.fromkeys(launch_of(x).variant() for x in tiny_dtypes(dtype))
    for step, choice in _samples(dtype, gpu, options):
        builder = LaunchBuilder(step)
        family_of(choice).lower(builder, step, choice, gpu)
        variants |= dict.fromkeys(x.variant() for x in builder.launch_list().launches)
    return list(variants)


def _samples(dtype: str, gpu: Gpu, options: KernelOptions) -> Iterator[tuple[Contraction, Choice]]:
    wide = real(accumulator(dtype))
    yield _reversal(wide, 2), COPY
    # Packing takes real sums, and many slices are added up in double precision.
    for summed in (dtype, wide, double(dtype)):
        for modes in (FEW_MODES, FEW_MODES + 1):
            yield _reversal(summed, modes), Choice("multiply_sum", ALONG, generic=True)
    if dtype in HALF_TYPES:
        yield from _products(dtype, (dtype, wide), gpu, options)
    if wide in ("float32", "float64"):
        yield from _products(wide, (wide,), gpu, options)
    if wide != "float32":
        yield from _on_int8(wide, gpu)


def _on_int8(compute: str, gpu: Gpu) -> Iterator[tuple[Contraction, Choice]]:
    """Yield the samples of the `int8` kernels, unless they lose on this GPU even for a huge product."""
    huge = _product(1 << 20, compute, compute)
    if int8_margin(huge) * gpu.target.int8_seconds(huge) < gpu.target.native_seconds(huge):
        method, held = ("moduli", len(MODULI)) if compute == "float64" else ("digits", 0)
        for tile in int8_tiles(gpu):
            # With an odd side, no operand is read in place.
            yield (
                _product(33, compute, compute),
                Choice("int8", tile, 1, method, generic=True, held_moduli=held),
            )


def _product(side: int, compute: str, output: str) -> Contraction:
    operands = Strided(compute, (1, side, 0)), Strided(compute, (1, 0, side))
    return Contraction((side,) * 3, operands, Strided(output, (0, 1, side)), compute)


def _products(
    compute: str, outputs: tuple[str, ...], gpu: Gpu, options: KernelOptions
) -> Iterator[tuple[Contraction, Choice]]:
    method = method_for(compute, options.precision, gpu)
    for dtype in outputs:
        step = _product(16, compute, dtype)
        for rated in tiles_for(compute, method, gpu):
            yield step, Choice("matmul", rated.tile, method=method, generic=True)
        if method in ("split3", "ieee") and (tile := planes_tile(gpu)):
            yield step, Choice("planes", tile, method="split3", generic=True)


def _reversal(dtype: str, modes: int) -> Contraction:
    """Return a transpose in which no two modes merge."""
    strides = tuple(2**mode for mode in range(modes))
    return Contraction((2,) * modes, (Strided(dtype, strides[::-1]),), Strided(dtype, strides), real(dtype))
