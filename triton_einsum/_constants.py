"""`plan(constants=...)`: the einsums that run once, the one that each call runs, and the values between.

The planner hoists the work. Each of its einsums is then spelled as an equation and dispatched like any call,
since a plan may be called with any library's arrays, and with other dtypes than it was made for.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ._arrays import as_array, is_dataset, is_foreign, name_of
from ._numpy import Uploaded, device_for
from ._overrides import is_tensor, require_dense
from ._plans import Planned, plan_shapes
from ._settings import Settings, computing_dtype, settings_of, thawed
from ._torch.internals import is_unguarded, needs_operator
from ._torch_dtypes import has_lone_sum, torch_dtype
from ._tracing import constant
from .planner.dtypes import HALF_TYPES, accumulator, is_complex, is_integral, real
from .planner.errors import EinsumError
from .planner.ir.network import Network, Operand, labels_of
from .planner.promotion import result_dtype
from .planner.search.path import to_path
from .planner.text import plural, shorten, show_bytes
from .planner.transforms.constants import hoisted, kept_nodes, tree_with_constants
from .runtime.devices.host_device import HostDevice

Dispatch = Callable[..., Any]  # `_api._dispatch`, which takes the arrays of any library

# Bytes that may be kept beyond the constants' own, where there is no memory limit. Not measured.
_SPARE_BYTES = 256 << 20


class Folding(NamedTuple):
    """An einsum with constants, split into einsums that run once and one that each call runs."""

    arrays: dict[int, Any]  # a copy of each constant, by its position
    # For each value that is kept: the constants that it is made from, with an equation in words and its
    # frozen settings. With no equation, it is the constant itself.
    kept: list[tuple[tuple[int, ...], str | None, str]]
    equation: str  # of a call, in words: the kept values, and then the operands that it is given
    shapes: list[tuple[int, ...]] | None  # of those operands with their groups split, if there are groups
    shape: list[int] | None  # the result's, if that equation gives it another
    summary: str  # for the plan's table
    has_lone_sum: bool  # whether torch would widen the whole einsum's integers


def plan_with_constants(
    equation: str,
    plan_whole: Callable[[Settings, Any], Planned],
    arrays: Sequence[Any],
    positions: Iterable[int],
    settings: Settings,
    load: Any,
    dispatch: Dispatch,
    copies: dict[int, Any] | None = None,
) -> tuple[Planned, Folding | None]:
    """Plan an einsum with constants. `plan_whole` takes settings and a file, and knows of no constants.

    `copies` are a pickle's constants. They are not read here, since `torch.load` may fill them only later.
    """
    constants = _checked(positions, arrays)
    whole = plan_whole(settings, load)
    if not constants:
        return whole, None
    network, limit = whole.order.network, whole.order.memory_limit
    own_bytes = sum(network.operands[x].bytes for x in constants)
    most_bytes = limit // 2 if limit else own_bytes + _SPARE_BYTES
    if load is None and settings.options.path is None and whole.order.slices == 1:
        tree = tree_with_constants(network, whole.order.tree, constants, settings.options, most_bytes)
        whole = plan_whole(settings.with_options(path=tuple(to_path(tree.pairs))), None)

    tree = whole.order.tree
    setup, body = hoisted(network, tree, kept_nodes(network, tree, constants, most_bytes))
    kept_bytes = sum(dict(body.inputs)[name].bytes for name in setup.outputs)
    if kept_bytes > most_bytes and limit:
        raise EinsumError(
            f"the constants take {show_bytes(kept_bytes)}, which is more than half of the memory limit; "
            "raise it, or make fewer operands constant"
        )
    left = settings.with_options(memory_limit=limit and limit - kept_bytes)._replace(words=True)
    position, made = dict(zip(dict(setup.inputs), constants)), {x.name: x for x in setup.nodes}

    def once(name: str) -> tuple[tuple[int, ...], str | None, str]:
        if name not in made:
            return (position[name],), None, ""
        _, op, reads, path, _ = made[name]
        return (
            tuple(position[x] for x in reads),
            _equation(op),
            left.with_options(path=path)._replace(out_dtype=None).frozen(),
        )

    ((_, op, reads, path, _),) = body.nodes
    own = left.with_options(path=path)._replace(unrounded=tuple(i for i, x in enumerate(reads) if x in made))
    described = [Operand(x.shape, x.dtype) for x in op.operands]
    each_call, shape = (
        plan_shapes(_equation(op), described, network.dtype, own, None, None),
        whole.description["shape"],
    )
    others, pairs = [x for x in range(len(arrays)) if x not in constants], len(tree.pairs)
    ahead = f"{pairs - len(reads) + 1} of {plural(pairs, 'pair')} computed once"
    split_equation = whole.grouping.equation if whole.grouping else equation
    folding = Folding(
        arrays=copies or {x: _copy(arrays[x], network.operands[x].shape, dispatch) for x in constants},
        kept=list(map(once, setup.outputs)),
        equation=_equation(op),
        shapes=[network.operands[x].shape for x in others] if whole.grouping else None,
        shape=None if each_call.description["shape"] == shape else shape,
        summary=f"{plural(len(constants), 'operand')}, with {ahead} and {show_bytes(kept_bytes)} kept",
        has_lone_sum=has_lone_sum(split_equation, [x.shape for x in network.operands], settings.words),
    )
    description = each_call.description | {
        "shape": shape,
        "path": whole.description["path"],
        "peak_bytes": each_call.description["peak_bytes"] + kept_bytes,
        "memory_limit": limit,
    }
    shapes = [whole.shapes[x] for x in others]
    planned = whole._replace(shapes=shapes, settings=each_call.settings, description=description)
    return planned, folding


def _checked(positions: Iterable[int], arrays: Sequence[Any]) -> list[int]:
    try:
        given = list(positions)
        if any(isinstance(x, bool) for x in given):  # a mask would be taken for positions 0 and 1
            raise TypeError
        constants = sorted(map(index, given))
    except TypeError:
        raise EinsumError(
            f"constants lists the positions of operands, as in [0, 2], not {shorten(repr(positions))}"
        ) from None
    for x, following in zip(constants, [*constants[1:], None]):
        if not 0 <= x < len(arrays):
            raise EinsumError(f"constant {x} is no operand's position, which are 0 to {len(arrays) - 1}")
        if x == following:
            raise EinsumError(f"constants lists operand {x} twice")
        if isinstance(arrays[x], tuple) and not isinstance(arrays[x], Operand):
            raise EinsumError(f"operand {x} is constant, so give its array and not its shape")
        if getattr(arrays[x], "requires_grad", False):
            raise EinsumError(
                f"operand {x} is constant, so it gets no gradient; detach it, or pass it in each call"
            )
    return constants


def _copy(array: Any, shape: tuple[int, ...], dispatch: Dispatch) -> Any:
    """Copy a constant within its own library, with any groups split."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        with torch.inference_mode(False):  # or no backward pass could save it
            return array.clone().reshape(shape)
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        return copied(array, None, dispatch).reshape(shape)
    array = np.array(as_array(array))
    return array.astype(array.dtype.newbyteorder("="), copy=False).reshape(shape)


def _equation(op: Network) -> str:
    """Spell an einsum in words, keeping each name that is one. The output drops axes of size 1."""
    spare = "_" * (1 + max([len(name) - len(name.lstrip("_")) for name in op.names], default=0))
    words: dict[int | None, str] = {None: spare}  # which every axis of size 1 shares
    for label, name in enumerate(op.names):
        words[label] = name if re.fullmatch(r"[^\W\d]\w*", name) else f"{spare}{label}"
    inputs = [" ".join(words[label] for label in term) for term in op.terms]
    return f"{','.join(inputs)}->{' '.join(words[label] for label in labels_of(op.output))}"


class Constants:
    """Makes a plan's calls, and computes the kept values at the first one with each dtype on each device."""

    def __init__(self, folding: Folding, dtype: Any, dispatch: Dispatch) -> None:
        self._folding, self._dispatch = folding, dispatch
        self._chosen = None if dtype is None else name_of(dtype)
        self._dtypes = tuple({name_of(x.dtype) for x in folding.arrays.values()})
        self._tensors = _tensors_among(list(folding.arrays.values()))[:1]
        # By dtype and place: the values, and the exponent that was stripped from each that has one.
        self._kept: dict[tuple[str, Any], tuple[list[Any], list[Any]]] = {}

    @staticmethod
    def as_arrays(operands: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([x if is_tensor(x) or is_foreign(x) or is_dataset(x) else as_array(x) for x in operands])

    def call(
        self, operands: Sequence[Any], shapes: Sequence[tuple[int, ...]], out: Any, settings: Settings
    ) -> Any:
        """Return the result for operands from `as_arrays`, which have the planned `shapes`."""
        folding, dispatch = self._folding, self._dispatch
        if tensors := _tensors_among(operands):
            for x in tensors:
                require_dense(x, "an operand")
            operands = _pinned_if_traced(operands, shapes)
        # The compiler of torch 2.10 cannot trace `bool` of a list.
        torch_dtypes = len(tensors + self._tensors) > 0 and settings.follows_torch
        if folding.shapes:
            operands = [_reshaped(x, shape) for x, shape in zip(operands, folding.shapes)]
        # As in NumPy, `out` takes part in the promotion.
        promoted = [*operands, out] if isinstance(out, np.ndarray) else operands
        given = tuple([x.dtype for x in promoted])
        dtype = _dtype_of(
            self._dtypes,
            given,
            self._chosen,
            torch_dtypes,
            folding.has_lone_sum,
            settings.semiring,
            settings.out_dtype,
        )
        values, exponents = self._values(dtype, operands, settings)
        # Otherwise the arrays give that dtype by themselves, and autocast may change it.
        is_named = self._chosen or dtype in HALF_TYPES or is_integral(dtype) or isinstance(out, np.ndarray)
        result = dispatch(
            folding.equation,
            [*values, *operands],
            settings,
            out if folding.shape is None else None,
            dtype if is_named else None,
        )
        if isinstance(result, tuple):
            return self._delivered(result[0], out), sum(exponents, result[1])
        return self._delivered(result, out)

    def _delivered(self, result: Any, out: Any) -> Any:
        if self._folding.shape is None:
            return result
        result = result.reshape(self._folding.shape)
        return result if out is None else copied(result, out, self._dispatch)

    def _values(self, dtype: str, operands: Sequence[Any], settings: Settings) -> tuple[list[Any], list[Any]]:
        if tensors := _tensors_among(operands) or self._tensors:
            return self._as_tensors(dtype, tensors, settings)
        device = None
        if not any(map(is_foreign, [*operands, *self._folding.arrays.values()])):
            device = device_for(settings.options.device)
        if (dtype, device) not in self._kept:
            values, exponents = self._computed(self._folding.arrays, dtype, settings)
            values = [np.asarray(x) if isinstance(x, np.generic) else x for x in values]
            if device and not isinstance(device, HostDevice):
                values = list(map(Uploaded, values))
            self._kept[dtype, device] = values, exponents
        return self._kept[dtype, device]

    def _as_tensors(
        self, dtype: str, tensors: Sequence[Any], settings: Settings
    ) -> tuple[list[Any], list[Any]]:
        """Return the kept values on the tensors' device. A tracer's may be fake, so are not kept."""
        import torch

        from ._torch.compute import on_one_device

        place = tensors[0].device
        for x in tensors:  # a 0-d tensor may lie on the CPU beside others
            place = x.device if place.type == "cpu" else place
        if (dtype, place) in self._kept:
            return self._kept[dtype, place]

        def computed() -> tuple[list[Any], list[Any]]:
            arrays = {
                i: x.to(place)
                if isinstance(x, torch.Tensor)
                else on_one_device([torch.empty(0, device=place), x])[1]
                for i, x in self._folding.arrays.items()
            }
            return self._computed(arrays, dtype, settings)

        if needs_operator(tensors) or _is_capturing(place):
            return computed()
        with torch.inference_mode(False):  # or no backward pass could save them
            found = computed()
        if place.type == "cuda":  # later calls may come on other streams
            torch.cuda.current_stream(place).synchronize()
        return self._kept.setdefault((dtype, place), found)

    def _computed(
        self, arrays: dict[int, Any], dtype: str, settings: Settings
    ) -> tuple[list[Any], list[Any]]:
        values, exponents = [], []
        is_plain = not (settings.semiring or settings.strip_exponent or settings.out_dtype)
        for positions, equation, own_settings in self._folding.kept:
            operands = [arrays[x] for x in positions]
            value = operands[0]
            if equation is not None:
                wide = _kept_dtype(dtype, tuple([x.dtype for x in operands]), is_plain)
                value = self._dispatch(equation, operands, thawed(own_settings), dtype=wide)
                if isinstance(value, tuple):
                    value, exponent = value
                    exponents.append(exponent)
            values.append(value)
        return values, exponents


def copied(array: Any, out: Any, dispatch: Dispatch) -> Any:
    """Copy an array of any library, to `out` if that is given, with the checks that `einsum` makes of it."""
    settings = _ON_THE_HOST if isinstance(array, np.ndarray) else _IN_ITS_PLACE
    return dispatch("...->...", [array], settings, out, array.dtype)


_ON_THE_HOST, _IN_ITS_PLACE = (settings_of(device=x) for x in ("cpu", None))


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """Reshape an array. An h5py dataset cannot be reshaped, so it is read."""
    if tuple(array.shape) == shape:
        return array
    return (array if hasattr(array, "reshape") else np.asarray(array)).reshape(shape)


def _tensors_among(arrays: Sequence[Any]) -> list[Any]:
    return [x for x in arrays if is_tensor(x)]


def _pinned_if_traced(operands: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Sequence[Any]:
    """Make a traced graph refuse other shapes, since a call's equation has no labels for axes of size 1."""
    if not is_unguarded():
        return operands
    from ._torch.compute import pinned

    return [pinned(x, shape) if is_tensor(x) else x for x, shape in zip(operands, shapes)]


def _is_capturing(place: Any) -> bool:
    """Return whether launches are only recorded now, so that their results are not there for a later call."""
    if place.type != "cuda":
        return False
    cuda = sys.modules["torch"].cuda
    with cuda.device(place):  # each GPU has a current stream of its own
        return bool(cuda.is_current_stream_capturing())


@constant
def _dtype_of(
    constants: tuple[str, ...],
    operands: tuple[Any, ...],
    chosen: str | None,
    torch_dtypes: bool,
    has_lone_sum: bool,
    semiring: str | None,
    out_dtype: str | None,
) -> str:
    """Return the dtype of the whole einsum."""
    names = [*constants, *(name_of(x, "an operand") for x in operands)]
    if chosen is None and torch_dtypes:
        names = [torch_dtype(names, has_lone_sum)]
    dtype = result_dtype(names, chosen)
    return computing_dtype(dtype, chosen is not None, semiring, out_dtype)


@constant
def _kept_dtype(dtype: str, sources: tuple[Any, ...], is_plain: bool) -> str:
    """Return a kept value's dtype, as `intermediate_dtype` gives it for a step of the whole einsum."""
    if dtype == "bfloat16" and is_plain:
        return dtype
    return dtype if any(is_complex(name_of(x)) for x in sources) else real(accumulator(dtype))
