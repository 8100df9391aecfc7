"""Binds a program to its named inputs: finds and opens those that it needs, and compiles it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...planner.dtypes import DTYPES
from ...planner.errors import EinsumError, PastRange
from ...planner.options import Options
from ...planner.program.builder import require_fit
from ...planner.program.compiled import CompiledProgram, ProgramInput, StoredNumber
from ...planner.program.formulas import Number, common_dtype
from ...planner.program.parsing import parse, parse_condition
from ...planner.program.source import ProgramSource, program_of, unknown_name
from ...planner.program.syntax import LARGEST_WHOLE
from ...planner.text import shorten
from ...runtime.arrays.blocks import MemoryArray, Source
from ...runtime.arrays.samples import Sample
from ...runtime.execute.program import numbers_of
from ..display.progress import note
from ..files.inputs import Inputs, is_pipe
from ..files.names import parse_shape, resolve
from ..options import warn_of_repeat
from ..request import Request, sizes_in, split_name
from ..spellings import SHAPE_DTYPE, parse_number
from .equation import FromShape

# A command reads its program twice: to check the outputs before any input is read, and to bind it.
_parse = lru_cache(1)(parse)


class BoundProgram(NamedTuple):
    """A compiled program with the inputs that it needs opened."""

    compiled: CompiledProgram
    arrays: dict[str, Source]  # the input arrays, by the program's names
    numbers: dict[str, complex]  # the inputs that were given as numbers

    @property
    def iterates(self) -> bool:
        program = self.compiled.program
        return program.repeat > 1 or program.until is not None

    @property
    def sources(self) -> dict[str, Source]:
        """The input arrays, and the program's constants that its graphs read as arrays."""
        return self.arrays | {name: MemoryArray(x, name) for name, x in numbers_of(self.compiled).items()}


def read_program(request: Request) -> ProgramSource:
    """Parse a program and choose its outputs. This raises every error that needs no input."""
    statements = _parse(request.text, request.source)
    until = None if request.until is None else parse_condition(request.until, "--until")
    outputs = [name or statements[-1].target.name for name in request.output_names]
    if twice := [name for position, name in enumerate(outputs) if name in outputs[:position]]:
        raise EinsumError(f"{twice[0]} is given out twice; name each output once, as in -o NAME=FILE")
    return program_of(statements, outputs, request.repeat, until, sizes_in(request))


def require_clear_outputs(request: Request) -> None:
    """Refuse an output file that has the name of one of the program's variables."""
    program = read_program(request)
    if request.differentiate:
        for text in request.outputs:
            if text in program.inputs:
                raise EinsumError(
                    f"-o {text} could be an input or a file; write -o {text}=FILE or -o ./{text}"
                )
            if text in program.assigned:
                raise EinsumError(
                    f"-o {text} could be a variable or a file; write --of {text} or -o ./{text}"
                )
        return
    for name, text in zip(request.output_names, request.outputs):
        if name is None and text in program.assigned:
            raise EinsumError(f"-o {text} could be a variable or a file; write -o {text}=FILE or -o ./{text}")


def bind_program(
    request: Request, options: Options, inputs: Inputs, from_shape: FromShape | None = None
) -> BoundProgram:
    """Open a program's inputs and compile it. With `from_shape`, an input may be a bare shape."""
    program = read_program(request)
    arrays: dict[str, Source] = {}
    numbers: dict[str, complex] = {}
    described: dict[str, ProgramInput] = {}
    for name, text in _input_for_each_name(request, program, inputs).items():
        is_file = bool(text and resolve(text))
        number = (
            None
            if is_file
            else _number(text)
            if text or name not in program.constants
            else program.constants[name]
        )
        is_number = number is not None and not (name in program.inputs and program.inputs[name].indices)
        may_be_shape = not is_file and not is_number
        if may_be_shape and from_shape and (shape := parse_shape(text, request.dtype or SHAPE_DTYPE)):
            arrays[name] = from_shape(shape)
        elif number is not None and name in program.carried:  # no kernel can hold it as a constant
            described[name] = stored = StoredNumber(common_dtype([Number(number)]))
            require_fit([number], stored.dtype, program.inputs[name].place)
            arrays[name] = MemoryArray(np.array(number, stored.dtype), name)
        elif number is not None:
            numbers[name], described[name] = number, Number(number)
        elif name in program.inputs or is_pipe(text):  # a pipe's later arrays lie behind this one
            arrays[name] = inputs.open(text)
    arrays = {name: arrays[name] for name in program.inputs if name in arrays}
    numbers = {name: numbers[name] for name in program.inputs if name in numbers}
    described = {name: described.get(name) or arrays[name].operand for name in (*arrays, *numbers)}
    arguments = program, described, options, request.out_dtype, request.dtype
    if options.saved_plan:
        from ...runtime.plan_files import load_program

        compiled = load_program(*arguments)
    else:
        compiled = CompiledProgram(*arguments)
    for name, source in arrays.items():  # the random data of a bare shape must be in range as subscripts
        if (
            isinstance(source, Sample)
            and name in program.positional
            and DTYPES[source.operand.dtype].kind in "iu"
        ):
            arrays[name] = source.as_positions(compiled.least_axis_indexed_by(name) or 0)
    return BoundProgram(compiled, arrays, numbers)


def _number(text: str) -> complex | None:
    """Return the number that a text spells, if any. An integer past 64 bits is a float, as a literal is."""
    try:
        number = parse_number(text)
    except PastRange:
        raise
    except EinsumError:
        return None
    return float(number) if isinstance(number, int) and abs(number) >= LARGEST_WHOLE else number


def _input_for_each_name(request: Request, program: ProgramSource, inputs: Inputs) -> dict[str, str]:
    """Return the input for each name. Those given as NAME=INPUT come first, in the order typed.

    A constant that nothing gives has the empty text.
    """
    named: dict[str, str] = {}
    containers = []
    for argument in request.inputs:
        name, text = (None, argument) if resolve(argument) else split_name(argument, request.text)
        if name is None:
            containers.append(text)
            continue
        if name in named:
            warn_of_repeat(f"the input {name}", 2)
        named[name] = text
    offers: dict[str, list[str]] = {}
    for container in dict.fromkeys(containers):
        for name, text in _members_by_name(container, inputs).items():
            offers.setdefault(name, []).append(text)
    chosen = dict(named)
    for name, tensor in program.inputs.items():
        if name in named:
            continue
        if name not in offers and name in program.constants:
            chosen[name] = ""
            continue
        if name not in offers:
            is_updated = any(x.target is tensor and tensor.subscripts for x in program.statements)
            raise unknown_name(
                tensor, [*named, *offers, *program.assigned], f"give it as {name}=FILE", is_updated
            )
        if len(offers[name]) > 1:
            first, second, *_ = offers[name]
            raise tensor.place.error(f"{name} is both {first} and {second}; choose one, as in {name}={first}")
        chosen[name] = offers[name][0]
    for warning in program.warnings:
        note(warning)
    if unread := [name for name in named if name not in program.inputs]:
        note(f"the outputs do not need the input {shorten(', '.join(unread))}")
    return chosen


def _members_by_name(container: str, inputs: Inputs) -> dict[str, str]:
    """Return a container's arrays by their own names. `run.h5:/water` gives those of that group."""
    name = resolve(container)
    if name is None:
        raise EinsumError(f"cannot read {container}: no such file")
    members = inputs.members(name.path) if name.block is None else None
    group = f"{name.member.strip('/')}/".lstrip("/") if name.member else ""
    inside = [x for x in members or () if x.lstrip("/").startswith(group)]
    if members is None or (group and not inside):
        raise EinsumError(f"{container} is no file of named arrays; give it a name, as in x={container}")
    return {member.lstrip("/").removeprefix(group): f"{name.path}:{member}" for member in inside}
