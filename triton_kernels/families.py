"""The table of kernel families.

A specialised family compiles kernels for a step's own layout. A generic family has a few kernels that take
any layout at run time, so they are compiled once. `lowering.py` weighs the two kinds against each other.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..planner.dtypes import is_integral
from ..planner.steps.contraction import Contraction
from ..planner.steps.int8_planes import has_int8_planes
from .builder import LaunchBuilder
from .choice import Choice, KernelVerdict, LoweringContext
from .gpu import Gpu


class KernelFamily(NamedTuple):
    """One row of the table: the kernels that run one kind of step.

    Its module defines `choices` and `lower`. It is imported at the first step that the family `takes`, so
    that other jobs start no later.
    """

    name: str  # as `einsum plan` and `einsum profile` show it
    module: str  # relative to this package
    kernels: tuple[str, ...]  # its values of `Choice.kernel`
    takes: Callable[[Contraction], bool]  # whether it does a step's kind of arithmetic at all
    is_generic: bool = False
    # Whether tuning also times the fallback family's default, because the crossover is not measured.
    is_tuned_against_fallback: bool = False

    def choices(self, context: LoweringContext) -> list[KernelVerdict]:
        """Return its choices for a step, the best first, and the reasons for what it excludes."""
        verdicts: list[KernelVerdict] = self._module().choices(context)
        return verdicts

    def lower(self, builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
        """Add the launches of one of its choices to the builder."""
        self._module().lower(builder, contraction, choice, gpu)

    def _module(self) -> Any:
        return import_module(f"{__package__}.{self.module}")


def _is_sum_of_products(step: Contraction) -> bool:
    return step.is_product


def _has_expr(step: Contraction) -> bool:
    return step.expr is not None


def _is_floating_product(step: Contraction) -> bool:
    return step.is_product and not is_integral(step.compute)


def _is_wide_or_integer_product(step: Contraction) -> bool:
    return (
        step.is_product
        and len(step.operands) > 1
        and (is_integral(step.compute) or step.compute == "float64")
    )


def _may_lack_tensor_cores(step: Contraction) -> bool:
    return _is_wide_or_integer_product(step) or (step.expr is not None and not step.computes_positions)


def _is_fused(step: Contraction) -> bool:
    return bool(step.parts)


def _is_chain_of_products(step: Contraction) -> bool:
    return bool(step.parts) and not any(x.expr for x in step.parts)


_MATMUL_KERNELS = ("matmul", "planes", "tma", "lanes", "warps", "blend")
FAMILIES = (
    # The first specialised family that has a choice gets the step. The last that takes it is the fallback,
    # and always has one.
    KernelFamily("transpose", "transpose.family", ("transpose",), _is_sum_of_products),
    KernelFamily("apply", "gate.family", ("apply",), _is_floating_product),
    KernelFamily("int8", "int8.family", ("int8",), has_int8_planes),
    KernelFamily("matmul", "matmul.family", _MATMUL_KERNELS, _is_floating_product),
    KernelFamily(
        "blocked", "blocked.family", ("blocked",), _may_lack_tensor_cores, is_tuned_against_fallback=True
    ),
    KernelFamily("multiply_sum", "reduce.family", ("multiply_sum",), _is_sum_of_products),
    KernelFamily("elementwise", "elementwise.family", ("elementwise",), _has_expr),
    KernelFamily("scatter", "scatter.family", ("scatter",), lambda step: step.action == "scatter"),
    KernelFamily("sort", "scatter.sort", ("sort",), lambda step: step.action == "sort"),
    KernelFamily("cumsum", "cumsum.family", ("cumsum",), lambda step: step.action.endswith("cumsum")),
    KernelFamily("rows", "rows.family", ("rows",), _is_fused, is_tuned_against_fallback=True),
    KernelFamily("fused", "fused.family", ("fused",), _is_fused, is_tuned_against_fallback=True),
    KernelFamily("unfused", "unfused.family", ("unfused",), _is_fused),
    # The generic families compete by their estimates. None takes an expression, which must be compiled in.
    KernelFamily("transpose", "base.copy", ("transpose",), _is_sum_of_products, is_generic=True),
    KernelFamily("multiply_sum", "base.sum", ("multiply_sum",), _is_sum_of_products, is_generic=True),
    KernelFamily("matmul", "base.product", ("matmul", "planes"), _is_sum_of_products, is_generic=True),
    KernelFamily("int8", "int8.generic", ("int8",), has_int8_planes, is_generic=True),
    KernelFamily("unfused", "unfused.generic", ("unfused",), _is_chain_of_products, is_generic=True),
)


def families_for(contraction: Contraction, generic: bool = False) -> list[KernelFamily]:
    """Return the specialised families that take a step, or the generic ones, in the table's order."""
    return [x for x in FAMILIES if x.is_generic == generic and x.takes(contraction)]


def family_of(choice: Choice) -> KernelFamily:
    return next(x for x in FAMILIES if x.is_generic == choice.generic and choice.kernel in x.kernels)
