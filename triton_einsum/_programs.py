"""A program's calls: its inputs as arrays and numbers, and the loop over its graphs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from ._arrays import as_array, is_dataset
from ._calls import GraphCall
from ._groups import checked_sizes
from ._overrides import is_tensor, refuse_overriding, require_dense
from ._settings import SYMBOLS
from .planner.dtypes import is_integral
from .planner.errors import EinsumError
from .planner.ir.network import Operand
from .planner.options import Options
from .planner.program.compiled import CompiledProgram, Phase, ProgramInput, StoredNumber
from .planner.program.formulas import Number, common_dtype
from .planner.program.parsing import parse, parse_condition
from .planner.program.source import program_of, unknown_name
from .planner.size_classes import class_sizes, with_sizes
from .runtime.execute.program import numbers_of

T = TypeVar("T")
Numbers = Mapping[str, complex]  # the inputs that were given as Python numbers, in the program's order
NumbersKey = tuple[tuple[str, complex, str], ...]

REMEMBERED = 256  # programs in each cache, each for one set of layouts and numbers. Not measured.


class ProgramCall:
    """A program's text and options, checked once for all of its calls."""

    def __init__(
        self,
        text: str,
        outputs: Sequence[str],
        repeat: int,
        until: str | None,
        dtype: str | None,
        options: Options,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(repeat, bool) or not isinstance(repeat, int | np.integer) or repeat < 1:
            raise EinsumError(f"repeat is a count of iterations, from 1 on, not {repeat!r}")
        if options.path is not None:
            raise EinsumError(
                "a program has many products, so optimize is 'time', 'flops' or 'size', not a path"
            )
        self.text, self.repeat, self.until = text, int(repeat), until
        self.dtype, self.options = dtype, options
        self.sizes = {index: int(size) for index, size in checked_sizes(sizes)}
        condition = None if until is None else parse_condition(until, "until")
        self.program = program_of(parse(text), outputs, self.repeat, condition, self.sizes)
        for warning in self.program.warnings:
            warnings.warn(warning, stacklevel=4)
        self.inputs: tuple[str, ...] = tuple(self.program.inputs)
        self.constants, self.depends_on_sizes = self.program.constants, self.program.depends_on_sizes
        self.outputs: tuple[str, ...] = self.program.outputs
        # Text, since `torch.compile` would take the integers for symbolic sizes.
        self.frozen = repr((text, self.outputs, self.repeat, until, dtype, self.sizes, tuple(options)))

    def sort_inputs(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Numbers, bool]:
        """Return the inputs that are arrays, those that are numbers, and whether any is a tensor."""
        arrays, numbers, has_tensor = {}, {}, False
        for name in self.inputs:
            if name not in given and name not in self.constants:
                advice = (
                    "pass it in a mapping, such as a state_dict" if "." in name else f"pass it as {name}="
                )
                raise unknown_name(self.program.inputs[name], list(map(str, given)), advice)
            value: Any = given[name] if name in given else self.constants[name]
            if type(value) is np.ndarray:
                arrays[name] = value
            elif is_tensor(value):
                require_dense(value, name)
                arrays[name], has_tensor = value, True
            elif type(value) in (int, float, complex) or type(value).__name__ in SYMBOLS:
                numbers[name] = value
            elif hasattr(type(value), "__torch_function__"):
                raise EinsumError(
                    f"{name} is a {type(value).__name__}, and a program needs arrays or tensors"
                )
            else:
                refuse_overriding([value], "a program cannot ask it")
                arrays[name] = value if is_dataset(value) else as_array(value)
        return arrays, numbers, has_tensor

    def array_names(self, numbers: NumbersKey) -> list[str]:
        """Return the names of the inputs that are not among the numbers."""
        numbered = {name for name, _, _ in numbers}
        return [name for name in self.inputs if name not in numbered]


def numbers_key(numbers: Numbers) -> NumbersKey:
    """Return the numbers as a cache's key. Their text tells 1 from 1.0, and 0.0 from -0.0."""
    return tuple([(name, x, repr(x)) for name, x in numbers.items()]) if numbers else ()


class SpecialisedProgram:
    """A program for one set of shapes, dtypes and numbers, with a call for each of its graphs.

    The calls take any sizes that fit their graphs' labels, so those graphs may have a size class's.
    """

    def __init__(self, call: ProgramCall, operands: Sequence[Operand], numbers: NumbersKey) -> None:
        names = call.array_names(numbers)
        inputs: dict[str, ProgramInput] = dict(zip(names, operands))
        scalars = {}
        for name, value, _ in numbers:
            if name in call.program.carried:  # it changes, so no kernel can hold it as a constant
                inputs[name] = stored = StoredNumber(common_dtype([Number(value)]))
                scalars[name] = np.array(value, stored.dtype)
            else:
                inputs[name] = Number(value)
        self.compiled = compiled = CompiledProgram(call.program, inputs, call.options, dtype=call.dtype)
        scalars |= numbers_of(compiled)
        self.names, self.scalars = [*names, *scalars], list(scalars.values())
        self._outputs = call.outputs
        self.calls = {
            id(x): GraphCall(x.graph, call.options.repeated(compiled.runs_of(x))) for x in compiled.phases
        }

    def iterate(
        self,
        inputs: Sequence[T],
        run: Callable[[GraphCall, list[T]], Sequence[T]],
        number_in: Callable[[T], complex],
    ) -> list[T]:
        """Run the graphs on arrays that the caller owns, which are the inputs and then the `scalars`."""
        compiled, values = self.compiled, dict(zip(self.names, inputs))

        def run_graph(each: Phase) -> None:
            graph = each.graph
            made = dict(zip(graph.outputs, run(self.calls[id(each)], [values[x] for x, _ in graph.inputs])))
            for name, output in each.makes.items():
                values[name] = made[output]

        run_graph(compiled.final_phase(compiled.advance(run_graph, lambda name: number_in(values[name]))))
        return [values[name] for name in self._outputs]


def specialised(call: ProgramCall, operands: Sequence[Operand], numbers: NumbersKey) -> SpecialisedProgram:
    """Return a program whose calls run on these arrays. Where it can be, that is their size class's."""
    if not (call.depends_on_sizes or call.options.memory_limit):
        sizes = class_sizes(size for x in operands for size in x.shape)
        if found := _class_program(call, tuple([with_sizes(x, sizes) for x in operands]), numbers):
            return found
    return SpecialisedProgram(call, operands, numbers)


@lru_cache(REMEMBERED)
def _class_program(
    call: ProgramCall, operands: tuple[Operand, ...], numbers: NumbersKey
) -> SpecialisedProgram | None:
    """Return the program of a size class, or None if it must be compiled for each set of sizes."""
    try:
        program = SpecialisedProgram(call, operands, numbers)
    except EinsumError:  # which the caller meets again, with the true sizes in its message
        return None
    # The range of a sum of integers follows from its length, and decides dtypes and guards.
    ops = (node.op for x in program.calls.values() for node in x.graph.nodes)
    return None if any(x.reduces and is_integral(x.dtype) for x in ops) else program
