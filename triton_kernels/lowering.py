"""A contraction to launches. Both halves are pure functions, so they are tested with no GPU."""

from dataclasses import replace
from math import gcd

from ..planner.contraction import Contraction
from ..planner.cost import LAUNCH_SECONDS, kernel_for
from ..planner.dtypes import is_complex, itemsize
from . import applying, lanes_launches, matmul_choice, matmul_launches, summing, tma_launches, transposing
from .choice import Choice
from .gpu import Gpu
from .launch import Launch, Pointer, Schedule, map_leaves
from .product import Product, product_of
from .views import Builder, ceil_div


def choose(contraction: Contraction, gpu: Gpu, precision: str, scratch: int) -> Choice:
    """The default way to run a step with at most `scratch` bytes beside its tensors."""
    return _choices(contraction, gpu, precision, scratch, wide=False)[0]


def candidates(contraction: Contraction, gpu: Gpu, precision: str, scratch: int) -> list[Choice]:
    """The ways that are worth timing, the default first."""
    default = choose(contraction, gpu, precision, scratch)
    return list(dict.fromkeys([default, *_choices(contraction, gpu, precision, scratch, wide=True)]))


def _choices(contraction: Contraction, gpu: Gpu, precision: str, scratch: int, wide: bool) -> list[Choice]:
    operands, output = contraction.operands, contraction.output
    alike = len(operands) == 1 and is_complex(operands[0].dtype) == is_complex(output.dtype)
    if alike and not contraction.summed and not contraction.addend:
        return transposing.choices(contraction)
    found: list[Choice] = []
    if len(operands) > 1 and (product := product_of(contraction)):
        batch, m, n, k = map(contraction.size, contraction.groups)
        dtype = output.dtype if is_complex(output.dtype) else contraction.compute
        kernel = kernel_for(m, n, k, dtype)
        if kernel_for(batch * max(m, n), min(m, n), k, dtype) == "apply":  # the batch can add to the rows
            found = applying.choices(contraction, product)
        has_dot = contraction.compute != "float64" or gpu.float64_dot
        if kernel != "multiply_sum" and has_dot and (wide or not found):
            found += _matmuls(contraction, product, gpu, precision, scratch, wide)
    return found or summing.choices(contraction, gpu, scratch)


def _matmuls(
    contraction: Contraction, product: Product, gpu: Gpu, precision: str, scratch: int, wide: bool
) -> list[Choice]:
    timed = matmul_choice.choices(contraction, product, gpu, precision, scratch, wide)
    timed += lanes_launches.choices(contraction, gpu)
    # Packing a part of the batch at a time needs a part of the scratch.
    batch, m, n, k = product.sizes(Builder(contraction))
    cramped = scratch < batch * (m * k + k * n + m * n) * itemsize(contraction.compute)
    for rounds in (2, 8) if product.batch and cramped else ():
        if contraction.extents[product.batch[-1]] >= 2 * rounds:
            part, _ = _rounds(contraction, rounds)[0]
            best = matmul_choice.choices(part, product, gpu, precision, scratch, wide=False)[:1]
            timed += [(1.05 * rounds * (t + LAUNCH_SECONDS), x._replace(rounds=rounds)) for t, x in best]
    return [choice for _, choice in sorted(timed, key=lambda x: x[0])]


def _rounds(contraction: Contraction, rounds: int) -> list[tuple[Contraction, list[int]]]:
    """Parts of the slowest batch mode, each with its tensors' offsets in bytes."""
    mode = contraction.groups.batch[-1]
    extent = contraction.extents[mode]
    step = ceil_div(extent, rounds)
    shifts = [step * x.strides[mode] * itemsize(x.dtype) for x in contraction.tensors]
    *operands, output = (
        x._replace(alignment=gcd(x.alignment, s)) for x, s in zip(contraction.tensors, shifts)
    )
    parts = []
    for i, start in enumerate(range(0, extent, step)):
        extents = list(contraction.extents)
        extents[mode] = min(step, extent - start)
        parts.append(
            (
                Contraction(tuple(extents), tuple(operands), output, contraction.compute),
                [i * s for s in shifts],
            )
        )
    return parts


def _shifted(launch: Launch, offsets: list[int]) -> Launch:
    def shift(leaf: object) -> object:
        if isinstance(leaf, Pointer) and leaf.slot < len(offsets):
            return replace(leaf, offset=leaf.offset + offsets[leaf.slot])
        return leaf

    return launch._replace(arguments=map_leaves(shift, launch.arguments))


def schedule(contraction: Contraction, choice: Choice, gpu: Gpu) -> Schedule:
    if choice.rounds > 1:
        parts = _rounds(contraction, choice.rounds)
        each = [(schedule(part, choice._replace(rounds=1), gpu), offsets) for part, offsets in parts]
        launches = tuple(_shifted(launch, offsets) for x, offsets in each for launch in x.launches)
        return Schedule(launches, each[0][0].scratch)
    builder = Builder(contraction)
    if choice.kernel == "transpose":
        transposing.lower(builder, contraction, choice)
    elif choice.kernel == "multiply_sum":
        summing.lower(builder, contraction, choice, gpu)
    elif choice.kernel == "lanes":
        lanes_launches.lower(builder, contraction, choice)
    else:
        product = product_of(contraction)
        assert product is not None
        if choice.kernel == "apply":
            applying.lower(builder, product, choice)
        else:
            (tma_launches if choice.kernel == "tma" else matmul_launches).lower(builder, product, choice, gpu)
    return builder.schedule()
