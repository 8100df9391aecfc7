"""Runs one contraction as NumPy calls, without blocking: a copy, a matmul on BLAS, or a plain loop."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy._core.einsumfunc import einsum as numpy_einsum  # a user may have put ours at `np.einsum`

from ....planner.dtypes import accumulator, double, is_complex, real
from ....planner.steps.contraction import Contraction, Strided
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype
from ..sequence import KernelCallable
from .matmul import matmul, suits_blas
from .views import NumpyProduct, operand_reader, shared_broadcast_modes, viewer

_LONGEST_NARROW_SUM = 64  # terms; a plain loop adds more than these in double precision. Not measured.


class UnblockedStep(NamedTuple):
    """A contraction's callable with no blocking, and what `CpuDevice` needs to decide whether to split it."""

    run: KernelCallable
    copied: list[Strided]  # the tensors of which it makes a temporary copy
    by_blas: bool = False  # whether it is a `numpy.matmul`


def unblocked_step(contraction: Contraction) -> UnblockedStep:
    operands, output = contraction.operands, contraction.output
    if not operands:
        view = viewer(contraction.extents, output)
        return UnblockedStep(lambda addresses: view(addresses[-1]).fill(0), [])

    if suits_blas(contraction):
        return _step_of(contraction, matmul(contraction, work_dtype(contraction)), by_blas=True)
    if len(operands) == 1 and not contraction.summed:
        kept, conjugated = contraction.kept, [x for x in operands if x.conjugate]
        copy = NumpyProduct(operand_reader(contraction, 0, kept), kept, conjugated)
        return UnblockedStep(_stored(contraction, copy), conjugated)
    return loop_step(contraction)


def loop_step(contraction: Contraction, order: Literal["K", "F"] = "K") -> UnblockedStep:
    """Return a contraction as NumPy's own loop, without BLAS.

    The inner loop runs along what is fastest in memory or, with order "F", along the first kept mode.
    """
    is_long = contraction.size(contraction.summed) > _LONGEST_NARROW_SUM
    work = work_dtype(contraction)
    product = _loop(contraction, double(work) if is_long else work, order)
    return _step_of(contraction, product, by_blas=False)


def work_dtype(contraction: Contraction) -> str:
    """Return the dtype in which NumPy multiplies and adds a contraction's operands."""
    work = accumulator(contraction.compute)
    if any(is_complex(x.dtype) for x in contraction.operands):
        return "complex128" if work == "float64" else "complex64"
    return work


def _step_of(contraction: Contraction, product: NumpyProduct, by_blas: bool) -> UnblockedStep:
    if product.modes is None:
        return UnblockedStep(product.compute, product.copied, by_blas)
    return UnblockedStep(_stored(contraction, product), [*product.copied, contraction.output], by_blas)


def _stored(contraction: Contraction, product: NumpyProduct) -> KernelCallable:
    """Return a callable that writes a product to the output, plus the addend if there is one."""
    extents, output, addend = contraction.extents, contraction.output, contraction.addend
    compute, target = product.compute, viewer(extents, output, modes=product.modes)
    if not addend:
        return lambda addresses: np.copyto(target(addresses[-1]), compute(addresses), "unsafe")
    added = viewer(extents, addend, modes=product.modes)
    wide = numpy_dtype(double(output.dtype) if real(addend.dtype) == "float64" else accumulator(output.dtype))

    def add(addresses: Sequence[int]) -> None:
        np.add(compute(addresses), added(addresses[-2]), target(addresses[-1]), dtype=wide, casting="unsafe")

    return add


def _loop(contraction: Contraction, work: str, order: Literal["K", "F"]) -> NumpyProduct:
    operands, kept, summed = contraction.operands, list(contraction.kept), contraction.summed
    dtype = numpy_dtype(work)
    in_place = contraction.output.dtype == work and not contraction.addend
    output = viewer(contraction.extents, contraction.output, modes=kept)
    terms = [[mode for mode, stride in enumerate(x.strides) if stride] for x in operands]
    terms[0] = sorted(terms[0] + shared_broadcast_modes(contraction))
    readers = [operand_reader(contraction, index, modes) for index, modes in enumerate(terms)]

    def add_up(addresses: Sequence[int]) -> Array:
        out: Any = output(addresses[-1]) if in_place else None
        return np.asarray(np.add.reduce(readers[0](addresses), summed, dtype, out))

    def multiply(addresses: Sequence[int]) -> Array:
        # With no sum `numpy.multiply` is faster, but its fused multiply-adds leave `z * conj(z)` complex.
        arguments = [x for read, modes in zip(readers, terms) for x in (read(addresses), modes)]
        out = output(addresses[-1]) if in_place else None
        return np.asarray(numpy_einsum(*arguments, kept, out=out, dtype=dtype, order=order, casting="unsafe"))

    conjugated = [x for x in operands if x.conjugate]
    return NumpyProduct(add_up if len(operands) == 1 else multiply, None if in_place else kept, conjugated)
