"""The leaves of a fused step's formulas as tensors, and its values as `Code`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...planner.fusion.costs import priced_forms
from ...planner.fusion.forms import FlatForm, Form
from ...planner.fusion.formulas import Formulas, Source
from ...planner.steps.contraction import Contraction
from ..elementwise.code import Code
from ..elementwise.family import operand_tensor
from ..elementwise.translate import OperandType, translate
from ..modes import ScalarTensor


class Loaded(NamedTuple):
    """A leaf that a kernel loads, or for a counter computes from its address."""

    tensor: ScalarTensor
    source: OperandType


def kernel_form(step: Contraction) -> tuple[Formulas, Form | None]:
    """Return a step's fastest form. A slice's may differ from that of the whole, which the planner priced."""
    priced = [x for x in priced_forms(step) if not isinstance(x.form, FlatForm)]
    return (priced[0].formulas, priced[0].form) if priced else (Formulas(step), None)


def loaded(formulas: Formulas, source: Source) -> Loaded:
    operand = formulas.step.operands[source.operand]
    tensor = fixed_at(operand_tensor(operand, source.operand), dict(source.fixed))
    return Loaded(tensor, OperandType(operand.dtype, operand.conjugate))


def loaded_sources(formulas: Formulas, positions: Iterable[int]) -> dict[Hashable, Loaded]:
    """Return what some values read of the step's operands."""
    return {x: loaded(formulas, x) for x in formulas.sources_of(*positions)}


def fixed_at(tensor: ScalarTensor, indices: Mapping[int, int]) -> ScalarTensor:
    """Return a tensor's part at one index of each of some modes."""
    strides = {mode: stride for mode, stride in tensor.strides.items() if mode not in indices}
    return tensor._replace(
        strides=strides, offset=tensor.offset + sum(tensor.stride(x) * i for x, i in indices.items())
    )


def code_of(
    formulas: Formulas,
    positions: Sequence[int],
    stored: Mapping[Hashable, OperandType],
    computed: Sequence[Hashable] = (),
) -> Code:
    """Return the code of some values. Its operands are the `stored` leaves, and then the `computed` ones."""
    expr, results = formulas.extracted(positions, [*stored, *computed])
    dtypes = [OperandType(formulas.dtype_of_leaf(x)) for x in computed]
    return translate(expr, (*stored.values(), *dtypes), results=results)
