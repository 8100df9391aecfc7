"""From a request to a network, its data and its plan."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...planner.dtypes import accumulator, is_complex, is_exact
from ...planner.errors import EinsumError
from ...planner.language.equation import parse
from ...planner.language.network import Network, Operand, network_of, with_addend
from ...planner.plan import Options, Plan, TooLarge, make_plan
from ...planner.search.path import from_path
from ...planner.text import plural, show_bytes
from ...runtime.arrays.blocks import MemoryArray, Source
from ...runtime.arrays.dtypes import numpy_dtype, result_dtype
from ..files.inputs import Inputs, container_at
from ..files.names import parse_shape, resolve
from ..options import Planning, Request, parse_path

SHAPE_DTYPE = "float32"  # of a bare shape that names none
_NETWORKS_KEPT = 256  # for a batch, whose jobs often repeat. Not measured.


class Job(NamedTuple):
    """A request with its inputs opened.

    `einsum 'ij,jk->ik' a.npy b.npy --scale 2 --add c.npy` has the sources a, b, 2, c and 1. Each number is
    an array with no axes.
    """

    network: Network  # all that the planner sees
    sources: list[Source]  # the operands, any scale, then each addend and its weight

    @property
    def result(self) -> Operand:
        return Operand(self.network.shape, self.network.dtype, "result")


def open_job(request: Request, inputs: Inputs, from_shape: Callable[[Operand], Source] | None = None) -> Job:
    """With `from_shape`, an operand that is no file may be a bare shape."""

    def source_of(text: str) -> Source:
        if from_shape is None or resolve(text):
            return inputs.open(text)
        shape = parse_shape(text, request.dtype or SHAPE_DTYPE)
        return from_shape(shape) if shape else inputs.open(text)  # which refuses it as a missing file

    sources = [source_of(text) for text in _operand_names(request, inputs)]
    for index in request.conj:
        if not 0 <= index < len(sources):
            raise EinsumError(f"cannot conjugate operand {index}: they are numbered 0 to {len(sources) - 1}")
    operands = tuple(
        x.operand._replace(conjugate=i in request.conj and is_complex(x.operand.dtype))
        for i, x in enumerate(sources)
    )
    weights = _weights(request)
    added = [source_of(text) for text in request.add]
    scalars = [x for x in (request.scale, *request.add_scale) if x is not None]
    dtype = result_dtype((x.operand.dtype for x in sources + added), request.dtype, scalars)
    network = _cached_network_of(request.equation, operands, dtype, request.words)
    if request.scale is not None:
        network = network._replace(scaled=True)
        sources.append(_scalar(request.scale, dtype, "the scale"))
    for addend, weight in zip(added, weights):
        network = with_addend(network, addend.operand)
        sources += [addend, _scalar(weight, dtype, "the added scale")]
    return Job(network, sources)


_cached_network_of = lru_cache(_NETWORKS_KEPT)(network_of)


def _weights(request: Request) -> Sequence[complex]:
    """One for each added array."""
    arrays, scales = len(request.add), len(request.add_scale)
    if scales and not arrays:
        raise EinsumError("there is no array for the added scale to multiply; give one with --add")
    if scales not in (0, arrays):
        raise EinsumError(
            f"{plural(arrays, 'added array')} but {plural(scales, 'added scale')}; "
            "give one --add-scale for each --add, in the same order"
        )
    return request.add_scale or [1] * arrays


def _operand_names(request: Request, inputs: Inputs) -> Sequence[str]:
    """A lone archive stands for all of its members, if the equation has a term for each."""
    try:
        terms = len(parse(request.equation, request.words).inputs)
    except EinsumError as error:
        with suppress(EinsumError):
            parse(request.equation, words=True)
            return request.inputs  # binding will tell whether to suggest --words
        raise error  # before any pipe is read
    one_for_many = len(request.inputs) == 1 and terms > 1
    if not one_for_many or container_at(request.inputs[0]) != "npz":
        return request.inputs
    members = inputs.all_members(request.inputs[0])
    if members and len(members) != terms:
        raise EinsumError(
            f"the equation has {terms} terms, but {request.inputs[0]} holds {len(members)} arrays"
        )
    return members or request.inputs


def _scalar(value: complex, dtype: str, name: str) -> MemoryArray:
    try:
        if is_exact(dtype) and isinstance(value, int):
            wrapped = np.array(value % 2**64, np.uint64).astype(dtype)  # as the sums wrap
            return MemoryArray(wrapped, name)
        with np.errstate(all="ignore"):
            return MemoryArray(np.array(value, numpy_dtype(accumulator(dtype))), name)
    except OverflowError:
        raise EinsumError(f"{name} is too large for {dtype}") from None


def plan_for(network: Network, planning: Planning, free: int | None = None) -> Plan:
    """`free` is the device's default limit, which holds where the user sets none."""
    pairs = None
    if planning.path is not None:
        pairs = tuple(from_path(parse_path(planning.path), len(network.operands)))
    limit = planning.memory_limit or free
    try:
        plan = make_plan(network, Options(planning.minimize, planning.effort, planning.seed, limit, pairs))
    except TooLarge as error:
        if planning.memory_limit or free is None:
            raise
        raise _no_room(error.least, free, "even when sliced") from None
    require_room(plan, free)
    return plan


def is_written_in_blocks(plan: Plan) -> bool:
    """Then the result's parts may come in any order, and its sink must be able to seek."""
    return plan.stages[-1].stage.blocks > 1


def require_room(plan: Plan, free: int | None) -> None:
    if free is not None and plan.peak_bytes > free:
        raise _no_room(plan.peak_bytes, free, "under this memory limit")


def _no_room(needed: int, free: int, how: str) -> EinsumError:
    return EinsumError(
        f"the job does not fit {how}: it needs {needed} bytes ({show_bytes(needed)}), "
        f"and the device has {free} bytes ({show_bytes(free)}) free"
    )
