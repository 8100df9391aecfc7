"""`einsum grad`: turns a job into one whose outputs are the gradients for its inputs."""

import os
from collections.abc import Sequence

import numpy as np

from ...planner.dtypes import is_integral
from ...planner.errors import EinsumError
from ...planner.ir.build import COTANGENT, RESULT, with_gradients
from ...planner.ir.graph import Graph
from ...planner.ir.network import Operand
from ...planner.promotion import result_dtype
from ...planner.text import plural, shorten, show_shape
from ...runtime.arrays.blocks import MemoryArray, Source, files_of
from ...runtime.arrays.formats.containers import WITH_PATHS, module_of
from ..files.inputs import Inputs, is_pipe
from ..files.names import resolve
from ..files.outputs import Destination
from ..files.targets import OutputTarget, check_apart
from .destinations import names_container
from .equation import split_like_result
from .job import Job

# Unrolling and planning take about 2 ms for each iteration of one statement on a CPU, and memory to match.
_MOST_ITERATIONS = 10_000
_PROGRAM_COTANGENT = "the cotangent"  # no identifier, since a program may have an input named `cotangent`


def differentiated(job: Job, inputs: Inputs) -> Job:
    """Return the job that computes the gradients that the request asks for."""
    if job.request.is_program:
        (graph, of), wrt, seed = _unrolled(job), _chosen_inputs(job), _PROGRAM_COTANGENT
    else:
        _require_differentiable(job)
        graph, of, wrt, seed = job.graph, RESULT, _chosen_operands(job, inputs), COTANGENT
    result = graph.arrays()[of]
    cotangent = _cotangent(job, result, inputs)
    graph = with_gradients(graph, of, wrt, cotangent.operand, job.request.dtype or result.dtype)
    graph = graph._replace(inputs=(*graph.inputs[:-1], (seed, cotangent.operand)), cotangents=((of, seed),))
    return job._replace(
        graph=graph,
        sources={**job.sources, seed: cotangent},
        outputs={x.name: x.name for x in graph.gradients},
    )


def _require_differentiable(job: Job) -> None:
    dtype, semiring = job.equation.network.dtype, job.request.semiring
    if dtype == "bool":
        raise EinsumError("a bool einsum has no gradient; choose a number type with --dtype")
    if semiring and is_integral(dtype):
        raise EinsumError(f"{semiring} has no gradient in integers; add --dtype float64")


def _chosen_operands(job: Job, inputs: Inputs) -> list[str]:
    """Return the graph's input for each --wrt, which is an operand's position or its name."""
    operands = job.equation.stored.names().operands
    chosen = []
    for text in job.request.wrt:
        try:
            indices = [int(text)]
        except ValueError:
            indices = [i for i, x in enumerate(operands) if input_name(job, x, inputs) == text]
        if len(indices) > 1:
            raise EinsumError(f"operands {indices[0]} and {indices[1]} are both {text}; give --wrt a number")
        if not (indices and 0 <= indices[0] < len(operands)):
            raise EinsumError(
                f"there is no operand {shorten(text)}: they are numbered 0 to {len(operands) - 1}"
            )
        chosen.append(operands[indices[0]])
    return chosen or list(operands)


def _unrolled(job: Job) -> tuple[Graph, str]:
    """Return a program's iterations as one graph, and the value that is to be differentiated."""
    if job.program.compiled.program.repeat > _MOST_ITERATIONS:
        raise EinsumError(f"a gradient unrolls the loop, so --repeat may be {_MOST_ITERATIONS:,} at most")
    unrolled = job.program.compiled.unrolled()
    ((name, value),) = unrolled.makes.items()
    if is_integral(dtype := unrolled.graph.arrays()[value].dtype):
        raise EinsumError(f"{name} is {dtype}, which has no gradient; add --dtype float64")
    read = dict(unrolled.graph.inputs)
    # An input that the compiler found no use for, such as the base of x[i] ** 0, has a gradient of zeros.
    unread = [(name, x.operand) for name, x in job.program.arrays.items() if name not in read]
    return unrolled.graph._replace(inputs=(*read.items(), *unread)), value


def _chosen_inputs(job: Job) -> list[str]:
    """Return the names in --wrt, or else those of all the arrays that a program reads as floats."""
    program = job.program
    arrays = {name: x for name, x in program.arrays.items() if name not in program.compiled.stored_numbers}
    dtypes = {name: x.operand.dtype for name, x in arrays.items()}
    floats = [
        name
        for name, x in dtypes.items()
        if not (is_integral(job.request.dtype or x) or program.compiled.keeps_dtype(name, x))
    ]
    for name in job.request.wrt:
        if name not in program.compiled.program.inputs:
            known = shorten(", ".join(arrays), 200) or "no array"
            raise EinsumError(f"{shorten(name)} is no input of what is differentiated, which reads {known}")
        if name not in arrays:
            raise EinsumError(f"{name} is a typed number, which has no gradient; give it in a file")
        if name not in floats:
            raise EinsumError(f"{name} holds integers, which have no gradient; add --dtype float64")
    if not floats:
        raise EinsumError("no input is an array of floats, so there is no gradient; add --dtype float64")
    return list(job.request.wrt) or floats


def _cotangent(job: Job, result: Operand, inputs: Inputs) -> Source:
    if not job.request.cotangent:
        broadcast_one = np.ones([1] * len(result.shape), bool)  # which any dtype accepts
        return MemoryArray(broadcast_one, "the cotangent")
    source = inputs.open(job.request.cotangent)
    given, grouping = source.operand, None if job.request.is_program else job.equation.grouping
    result_dtype([given.dtype], result.dtype)  # refuses a cotangent of a wider kind
    shape = grouping.shape if grouping else result.shape
    if given.shape != shape:
        raise EinsumError(
            f"{given.name} is {show_shape(given.shape)}, but a cotangent has the result's shape, "
            f"{show_shape(shape)}"
        )
    return split_like_result(source, grouping) if grouping else source


def input_name(job: Job, value: str, inputs: Inputs) -> str:
    """Return what the user calls one of the graph's inputs.

    A program names its inputs. An operand is named by its member, or by its file without the suffix.
    One from a pipe or a glob has no name of its own, and is `operand0`, `operand1` and so on.
    """
    if job.request.is_program:
        return value
    source = job.equation.stored.by_name()[value]
    origin, file = inputs.origin_of(source), resolve(source.operand.name)
    if origin.members and not origin.is_stack:
        (member,) = origin.members
        if name := member.name.lstrip("/") if member.kind in WITH_PATHS else member.name:
            return name
    if file and not is_pipe(file.path):
        return os.path.splitext(os.path.basename(os.path.normpath(file.path)))[0]
    return value.replace(" ", "")


def gradient_destinations(job: Job, named: Sequence[Destination], inputs: Inputs) -> Sequence[Destination]:
    """Return a destination for each gradient. With no -o, they follow each other on standard output."""
    gradients = job.graph.gradients
    if not job.request.outputs:
        return [Destination(None) for _ in gradients]
    if len(named) == 1 and names_container(job.request.outputs[0]):
        named, texts = [named[0]] * len(gradients), [job.request.outputs[0]] * len(gradients)
    else:
        texts = list(job.request.outputs)
    if len(named) != len(gradients):
        raise EinsumError(
            f"{plural(len(gradients), 'gradient')} but {plural(len(named), 'output')}; "
            "give one -o for each, or choose with --wrt, or name one container such as gradients.npz"
        )
    destinations = list(named)
    members: set[OutputTarget] = set()
    for position, (gradient, text) in enumerate(zip(gradients, texts)):
        if names_container(text):
            target = named[position].target._replace(member=input_name(job, gradient.of, inputs))
            if target in members:
                raise EinsumError(f"two gradients would both be {target}; give one -o for each")
            members.add(target)
            destinations[position] = Destination(target)
            destinations[position].guard(inputs.reads)
    _require_no_inputs([x.target for x in destinations if x.target in members], job, inputs)
    check_apart(x.target for x in destinations)
    return destinations


def _require_no_inputs(targets: Sequence[OutputTarget], job: Job, inputs: Inputs) -> None:
    """Refuse members whose names were chosen for the user, if writing them could destroy an input."""
    stored = job.sources if job.request.is_program else {**job.sources, **job.equation.stored.by_name()}
    members = [member for x in stored.values() for member in inputs.origin_of(x).members]
    files = {path for x in stored.values() for path in files_of(x)} | {x.path for x in members}
    for target in targets:
        if any(member.is_at(target) for member in members):
            raise EinsumError(f"a gradient would replace the input {target}; name another file")
    # Through links and virtual datasets, any member of an HDF5 file may hold an input that has another name.
    for path in {x.path for x in targets if x.kind == "hdf5" and os.path.exists(x.path)}:
        if not any(os.path.samefile(path, x) for x in files):
            continue
        for target in targets:
            if target.path == path and module_of("hdf5").has_member(path, target.member):
                raise EinsumError(
                    f"a gradient would replace {target}, in a file that an input is read from; "
                    f"name another file, or write -o {target} to replace it"
                )
