"""The public functions. NumPy loads with the first call, and torch when a tensor arrives."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ._overrides import ask_array_types, ask_torch_types, overriding, refuse_overriding, require_dense
from ._settings import Optimize, Scaling, Settings, is_own, settings_from, settings_of, thawed
from ._sublists import equation_of
from ._tracing import is_compiling
from .planner.errors import EinsumError
from .planner.text import plural

if TYPE_CHECKING:
    from ._constants import Constants, Folding

_PLAIN_PATHS = (bool, list, tuple, type(None))
_PICKLE_VERSION = 2  # of both classes


def einsum(
    equation: Any,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    scale: complex | None = None,
    add: Any = None,
    add_scale: complex | None = None,
    optimize: Optimize = "time",
    effort: str = "auto",
    seed: int = 0,
    precision: str = "full",
    specialize: str = "auto",
    memory_limit: int | str | None = None,
    device: str | None = None,
    words: bool = False,
    sizes: Mapping[str, int] | None = None,
    semiring: str | None = None,
    strip_exponent: bool = False,
    order: str | None = "K",
    casting: str = "same_kind",
) -> Any:
    """Evaluate an einsum, as `numpy.einsum` and `torch.einsum` do.

    Args:
        equation: Subscripts such as "ij,jk->ik", or the first operand of the interleaved sublist form.
        operands: NumPy arrays, torch tensors or DLPack arrays. The result is of the same kind.
        out: An array that receives the result, and is returned.
        dtype: The dtype to compute in. By default, NumPy's result type, or for tensors `torch.einsum`'s.
        out_dtype: The result's dtype, to which it is rounded once, at the end.
        scale: A number that multiplies the einsum before it is rounded.
        add: An array that is added after that. It broadcasts to the result.
        add_scale: A number that multiplies `add`.
        optimize: "time", "flops" or "size" to minimise, a path, or an optimizer or a tree of another library.
        effort: How long to search above 8 operands: "auto", "none", "low", "medium" or "high".
        seed: The seed of that search.
        precision: "fast" lets float32 products use TF32.
        specialize: Whether steps get GPU kernels of their own: "always", "never", or "auto" where that pays.
        memory_limit: Bytes, or a size such as "8GiB", that the work is sliced to fit.
        device: Where NumPy arrays are computed: "auto", "cuda", "cuda:N", "cpu" or "interpret".
        words: Whether labels are words: "batch q d, batch k d -> batch q k".
        sizes: Of labels in groups, where the shapes do not tell them: "(hd)i->hdi" with {"h": 12}.
        semiring: "max-plus", "min-plus", "max-times" or "log-plus", in place of a sum of products.
        strip_exponent: Keep within a float's range, and return `(mantissa, exponent)`. The einsum is
            `mantissa * 10**exponent`, and the exponent is a float64 scalar.
        order: As in NumPy. The result is in C order unless "F" is asked for, or "A" with Fortran operands.
        casting: As in NumPy, for `dtype` and `out`.

    Raises:
        EinsumError: The equation, the operands or an option is refused. It is a ValueError.
        DeviceError: The GPU, its driver or the compiler failed. It is a RuntimeError.
    """
    text, arrays = _split(equation, operands)
    owner = overriding(arrays if out is None and add is None else (*arrays, out, add))
    if owner is not None and (answer := _asked(owner, text, arrays, locals())) is not NotImplemented:
        return answer
    optimize = _path_from(optimize, text, arrays, words, sizes)
    settings = settings_of(
        optimize,
        effort,
        seed,
        precision,
        specialize,
        memory_limit,
        device,
        words,
        semiring,
        strip_exponent,
        out_dtype,
    )
    plain = scale is None and add is None and add_scale is None
    if semiring and not plain:
        raise EinsumError(f"scale and add have no meaning in {semiring}; make the array one more operand")
    scaling = None if plain else Scaling(scale, add, add_scale)
    return _dispatch(text, arrays, settings, out, dtype, sizes, scaling, str(order or "K").upper(), casting)


def plan(
    equation: Any,
    *operands: Any,
    dtype: Any = None,
    out_dtype: Any = None,
    optimize: Optimize = "time",
    effort: str = "auto",
    seed: int = 0,
    precision: str = "full",
    specialize: str = "auto",
    memory_limit: int | str | None = None,
    device: str | None = None,
    words: bool = False,
    sizes: Mapping[str, int] | None = None,
    semiring: str | None = None,
    strip_exponent: bool = False,
    load: str | os.PathLike[str] | None = None,
    constants: Iterable[int] | None = None,
) -> "Plan":
    """Plan an einsum once, to print it or to call it many times.

    The arguments are those of `einsum`. An operand may also be a tuple, which is a shape: its dtype is
    `dtype`, or float32. `load` names a file from `Plan.save` or `einsum plan --save` to follow instead.

    `constants` has the positions of operands that never change. The plan keeps a copy of those, computes once
    what depends on them alone, and is called with the other operands.
    """
    from ._arrays import name_of
    from ._groups import checked_sizes

    text, arrays = _split(equation, operands)
    refuse_overriding(arrays if constants is not None else (), "a plan cannot ask it")
    optimize = _path_from(optimize, text, arrays, words, sizes)
    settings = settings_of(
        optimize,
        effort,
        seed,
        precision,
        specialize,
        memory_limit,
        device,
        words,
        semiring,
        strip_exponent,
        out_dtype,
    )
    dtype = None if dtype is None else name_of(dtype)
    return Plan(text, arrays, dtype, settings, dict(checked_sizes(sizes)) or None, load, constants)


class Plan:
    """An einsum that `plan` has planned for fixed shapes. Call it with operands of the planned shapes."""

    __module__ = "triton_einsum"  # pickles name the class by its public home

    def __init__(
        self,
        equation: str,
        operands: Sequence[Any],
        dtype: str | None,
        settings: Settings,
        sizes: dict[str, int] | None,
        load: Any = None,
        constants: Iterable[int] | None = None,
        pickled: Mapping[str, Any] | None = None,
    ) -> None:
        """Plan the einsum. `pickled` is a state from `__getstate__`, with its decisions and constants."""
        from ._plans import operand_of, plan_shapes

        whole = partial(plan_shapes, equation, operands, dtype, sizes=sizes, pickled=pickled)
        self._folding: Folding | None = None
        self._constants: Constants | None = None
        if constants is None:
            planned = whole(settings, load)
        else:
            from . import _constants

            copies = pickled["constants"] if pickled else None
            planned, self._folding = _constants.plan_with_constants(
                equation, whole, operands, constants, settings, load, _dispatch, copies
            )
            self._constants = self._folding and _constants.Constants(self._folding, dtype, _dispatch)
        self._equation, self._shapes, self._dtype = equation, planned.shapes, dtype
        self._settings, self._sizes, self._saved = planned.settings, sizes, planned.saved
        self._frozen_settings = planned.settings.frozen()
        self._description = description = planned.description
        self.shape: tuple[int, ...] = tuple(description["shape"])
        self.dtype: str = description["dtype"]
        self.path: list[tuple[int, ...]] = [tuple(step) for step in description["path"]]
        self.flops: int = description["flops"]
        self.peak_bytes: int = description["peak_bytes"]

        described = [operand_of(x, f"operand {i}", dtype) for i, x in enumerate(operands)]
        keywords = settings.keywords()
        del keywords["optimize"]  # the saved plan holds the path that it led to
        self._state = {
            "version": _PICKLE_VERSION,
            "equation": equation,
            "operands": [{"shape": list(x.shape), "dtype": x.dtype} for x in described],
            "dtype": planned.order.network.dtype,
            "options": keywords | {"dtype": dtype, "sizes": sizes},
            "saved_plan": planned.saved,
            "loaded": pickled["loaded"] if pickled else load is not None,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle holds, which is plain data. A change needs a migration in runtime/compat.

        version     of this form
        equation    as it was given
        operands    the shape and the dtype of each, constants included
        dtype       the one that the plan computes in, since arrays and tensors promote differently
        options     keywords of `plan`
        saved_plan  the text that `save` writes, or None if `options` has the path as `optimize`
        loaded      whether calls follow the saved slices too, and not only the path
        constants   each constant's array by its position, with any groups split
        """
        return self._state | {"constants": self._folding.arrays if self._folding else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ._arrays import name_of
        from .planner.ir.network import Operand
        from .runtime.compat.pickles import upgraded_plan

        state = upgraded_plan(state)
        options = state["options"]
        operands = [Operand(tuple(x["shape"]), x["dtype"]) for x in state["operands"]]
        dtype = None if options["dtype"] is None else name_of(options["dtype"])
        settings, constants = settings_from(options), list(state["constants"]) or None
        arguments = operands, dtype, settings, options["sizes"], state["saved_plan"], constants, state
        Plan.__init__(self, state["equation"], *arguments)

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        if self._constants and len(operands) != len(self._shapes):
            wanted = plural(len(self._shapes), "operand")
            raise EinsumError(f"the plan takes {wanted} beside its constants, but got {len(operands)}")
        refuse_overriding(operands, "a plan cannot ask it")
        for number, x in enumerate(operands):
            if getattr(x, "is_nested", False):  # it may have no shape; a call checks for the other kinds
                require_dense(x, f"operand {number}")
        if self._constants:
            operands = self._constants.as_arrays(operands)
        shapes = [getattr(x, "shape", planned) for x, planned in zip(operands, self._shapes)]
        if shapes != self._shapes:
            raise EinsumError(f"the plan is for shapes {self._shapes}, not {[tuple(x) for x in shapes]}")
        settings = thawed(self._frozen_settings) if is_compiling() else self._settings
        if self._constants:
            return self._constants.call(operands, self._shapes, out, settings)
        return _dispatch(self._equation, operands, settings, out, self._dtype, self._sizes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `plan(load=...)` and `einsum run --plan` take, whole or not at all."""
        from .runtime.folders import write_text

        try:
            write_text(os.fsdecode(path), self._saved + "\n")
        except OSError as error:  # under its own name, and not the temporary file's
            raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None

    def __repr__(self) -> str:
        from .runtime.report.tables import plan_table

        table = plan_table(self._description)
        return f"{table}\nconstants    {self._folding.summary}" if self._folding else table


def program(
    text: str,
    *,
    outputs: str | Sequence[str] = (),
    repeat: int = 1,
    until: str | None = None,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    optimize: str = "time",
    effort: str = "auto",
    seed: int = 0,
    precision: str = "full",
    specialize: str = "auto",
    memory_limit: int | str | None = None,
    device: str | None = None,
) -> "Program":
    """Read statements in index notation, such as "y[i] = A[i,k] * x[k] + b[i]", to call them many times.

    Args:
        text: The program, as `einsum eval` takes it.
        outputs: The variables to return. By default, the last statement's.
        repeat: How many iterations to run, each from the values that the last left.
        until: A comparison of scalars, such as "change < 1e-9", that ends the iterations early. A call raises
            ArithmeticError if it is still false after the last.
        dtype: The dtype to which each input array is cast. A narrow integer's then wraps. Otherwise a call
            raises OverflowError for a result that does not fit its dtype.
        sizes: The sizes of the indices that the shapes do not tell, such as {"head": 12}.

    The other arguments are those of `einsum`.

    Raises:
        EinsumError: The text or an option is refused, with the line and the column.
    """
    from ._arrays import name_of

    settings = settings_of(optimize, effort, seed, precision, specialize, memory_limit, device)
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    return Program(
        text, names, repeat, until, settings, None if dtype is None else name_of(dtype, "dtype"), sizes
    )


class Program:
    """A parsed program in index notation. Call it with its inputs by name, as keywords or in a mapping."""

    __module__ = "triton_einsum"  # pickles name the class by its public home

    def __init__(
        self,
        text: str,
        outputs: tuple[str, ...],
        repeat: int,
        until: str | None,
        settings: Settings,
        dtype: str | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        from ._programs import ProgramCall

        self._call = call = ProgramCall(text, outputs, repeat, until, dtype, settings.options, sizes)
        self._settings = settings
        self.inputs: tuple[str, ...] = tuple(x for x in call.inputs if x not in call.constants)
        self.outputs: tuple[str, ...] = self._call.outputs

    def __call__(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Return the outputs by name, as tensors if any input is one. Names that are no input are ignored."""
        if arrays:
            wanted = [name for name in self._call.inputs if name in arrays and name not in named]
            named = {name: arrays[name] for name in wanted} | named
        given, numbers, has_tensor = self._call.sort_inputs(named)
        if has_tensor:
            import triton_einsum._torch.frontend as tensors  # as in `_dispatch`

            return dict(zip(self.outputs, tensors.program_of_tensors(self._call, given, numbers)))
        import triton_einsum._numpy_programs as numpy_arrays

        return dict(
            zip(self.outputs, numpy_arrays.program_of_arrays(self._call, list(given.values()), numbers))
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle holds: the text and the keywords of `program`, and none of the plans.

        A change needs a migration in runtime/compat.
        """
        call, accepted = self._call, program.__kwdefaults__ or {}
        keywords = {name: x for name, x in self._settings.keywords().items() if name in accepted}
        keywords |= {
            "outputs": list(call.outputs),
            "repeat": call.repeat,
            "until": call.until,
            "dtype": call.dtype,
            **({"sizes": call.sizes} if call.sizes else {}),
        }
        return {"version": _PICKLE_VERSION, "text": call.text, "options": keywords}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .runtime.compat.pickles import upgraded_program

        state = upgraded_program(state)
        vars(self).update(vars(program(state["text"], **state["options"])))

    def __repr__(self) -> str:
        return f"<program from {', '.join(self.inputs) or 'nothing'} to {', '.join(self.outputs)}>"


def _split(first: Any, rest: tuple[Any, ...]) -> tuple[str, Sequence[Any]]:
    """Return the equation and the operands, from either form of call."""
    if isinstance(first, str | bytes):
        text = first if isinstance(first, str) else first.decode()
        # torch also takes its operands as one list.
        listed = len(rest) == 1 and isinstance(rest[0], list | tuple) and any(map(_is_torchs, rest[0]))
        return text, rest[0] if listed else rest
    if not rest:
        raise EinsumError(
            "give an equation and its operands, or operands that are each followed by a sublist"
        )
    arguments = (first, *rest)
    count = len(arguments) // 2
    return equation_of(arguments[1 : 2 * count : 2], arguments[2 * count :]), arguments[0 : 2 * count : 2]


def _is_torchs(operand: Any) -> bool:
    """Return whether a value is a tensor, or stands for one as a proxy of `torch.fx` does."""
    return hasattr(type(operand), "__torch_function__")


def _asked(owner: Any, equation: str, operands: Sequence[Any], given: Mapping[str, Any]) -> Any:
    """Ask `owner`, the library or the operand that overrides einsum, with the non-default keywords."""
    defaults = einsum.__kwdefaults__ or {}
    keywords = {name: given[name] for name, default in defaults.items() if given[name] is not default}
    if owner is sys.modules.get("torch"):
        return ask_torch_types(einsum, equation, operands, keywords)
    return ask_array_types(owner, equation, operands, keywords)


def _path_from(
    optimize: Optimize, equation: str, operands: Sequence[Any], words: bool, sizes: Any
) -> Optimize:
    """Return `optimize`, with a path in place of another library's optimizer."""
    if is_own(optimize) if isinstance(optimize, str) else isinstance(optimize, _PLAIN_PATHS):
        return optimize
    from ._plans import path_from

    return path_from(optimize, equation, operands, words, sizes)


def _has_tensor(operands: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    for operand in operands:  # noqa: SIM110 - this is on the path of every call
        if torch is not None and isinstance(operand, torch.Tensor):
            return True
    return False


def _dispatch(
    equation: str,
    operands: Sequence[Any],
    settings: Settings,
    out: Any = None,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    scaling: Scaling | None = None,
    order: str = "K",
    casting: str = "same_kind",
) -> Any:
    """Pass a call whose keywords are checked to the front end for its arrays' library."""
    # The sizes, even if there are none, where the equation has to be read for its groups.
    sizes = {} if sizes is None and ("(" in equation or ")" in equation) else sizes
    if _has_tensor(operands) or (scaling and operands and _has_tensor(scaling.addends)):
        import triton_einsum._torch.frontend as tensors  # the form of import that costs least when repeated

        return tensors.einsum_of_tensors(
            equation, operands, scaling, out, dtype, settings, sizes, settings.follows_torch
        )
    import triton_einsum._numpy as arrays

    is_plain = scaling is None and out is None and dtype is None and sizes is None
    if is_plain and order == "K" and casting == "same_kind":
        result = arrays.plain_einsum(equation, operands, settings)
        if result is not None:
            return result
    return arrays.einsum_of_arrays(equation, operands, scaling, out, dtype, settings, order, casting, sizes)
