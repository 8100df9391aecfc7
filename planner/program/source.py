"""A program before any shape is known: its outputs, and the statements and inputs that they need."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..dtypes import DTYPES
from ..errors import EinsumError
from ..ir.functions import FUNCTIONS
from ..text import shorten
from .checks import require_clear_sums, require_clear_target
from .syntax import (
    CONSTANTS,
    LARGEST_WHOLE,
    Along,
    Condition,
    Expression,
    FunctionCall,
    Index,
    Reduction,
    Size,
    Statement,
    Tensor,
)

# The calls whose value is an integer whatever their arguments are, or that take no part in its value.
_ENDING_POSITIONS = (
    "argmax",
    "argmin",
    "any",
    "all",
    "zeros_like",
    *DTYPES,
    *(x.name for x in FUNCTIONS.values() if x.is_test),
)


class ProgramSource(NamedTuple):
    """The statements that a program's outputs need, with its loop.

    Here x is loop-carried, and the statement that makes z is dead:

    >>> from triton_einsum.planner.program.parsing import parse
    >>> statements = parse("z = b[i]; y[i] = A[i,k] * x[k]; x[i] = y[i] / 2")
    >>> program = program_of(statements, ["y"], repeat=5)
    >>> list(program.inputs), program.carried, [str(x.target) for x in program.statements]
    (['A', 'x'], ('x',), ['y[i]', 'x[i]'])
    """

    statements: tuple[Statement, ...]  # those that are needed, with the condition's last
    outputs: tuple[str, ...]
    inputs: dict[str, Tensor]  # the first read of each, by name
    carried: tuple[str, ...]  # the loop-carried inputs: one iteration assigns them, and the next reads them
    repeat: int  # the most iterations
    until: Condition | None
    assigned: tuple[str, ...]  # the names that any statement assigns, needed or not
    sizes: Mapping[str, int]  # of the indices that the user has named
    # The variables that subscripts are computed from. No option casts their integers.
    positional: frozenset[str]
    assigned_scalars: tuple[str, ...]  # those of `assigned` that some statement gives no subscripts

    @property
    def constants(self) -> dict[str, float]:
        """The inputs that need not be given, with their values."""
        return {
            name: x
            for name, x in CONSTANTS.items()
            if name in self.inputs and not self.inputs[name].subscripts
        }

    @property
    def calls(self) -> Iterator[FunctionCall]:
        """Every call of an elementwise function."""
        nodes = (x for each in self.statements for side in (each.target, each.value) for x in side.walk())
        return (x for x in nodes if isinstance(x, FunctionCall))

    @property
    def depends_on_sizes(self) -> bool:
        """True if its graphs hold sizes as constants, and so serve no others."""
        nodes = (x for each in self.statements for side in (each.target, each.value) for x in side.walk())
        return bool(self.sizes) or any(
            (isinstance(x, Size | Along) and getattr(x, "function", "") != "softmax")
            or (isinstance(x, Index) and not x.is_bare)
            or (isinstance(x, Tensor) and not x.is_plain)
            or getattr(x, "function", "") in ("mean", "prod", "argmax", "argmin", "zeros_like")
            for x in nodes
        )

    @property
    def warnings(self) -> list[str]:
        """A line for each index that has the name of a scalar, which it was probably meant to be."""
        scalars = {
            x.name for each in self.statements for x in (each.target, *each.tensors) if not x.subscripts
        }
        scalars |= set(self.assigned_scalars)
        found: dict[str, str] = {}
        for statement in self.statements if scalars else ():
            reduced = {i for x in statement.value.walk() if isinstance(x, Reduction) for i in x.indices}
            for x in statement.value.walk():
                if (
                    isinstance(x, Index)
                    and x.is_bare
                    and x.name in scalars - reduced.union(statement.target.free)
                ):
                    line = f"{x.place}: {x.name} is an index here, and is summed; the scalar is {x.name}[()]"
                    found.setdefault(x.name, line)
        return list(found.values())

    @property
    def tested(self) -> tuple[str, ...]:
        """The names of the condition's sides."""
        return (self.until.left.target.name, self.until.right.target.name) if self.until else ()


def program_of(
    statements: Sequence[Statement],
    outputs: Sequence[str],
    repeat: int = 1,
    until: Condition | None = None,
    sizes: Mapping[str, int] | None = None,
) -> ProgramSource:
    """Check the statements, and keep those that the outputs need. The default output is the last target."""
    outputs = tuple(dict.fromkeys(outputs or [statements[-1].target.name]))
    assigned = list(dict.fromkeys(x.target.name for x in statements))
    for name in outputs:
        if name not in assigned:
            known = shorten(", ".join(assigned), 200)
            raise EinsumError(f"the program assigns no {shorten(name)!r} to give out; it assigns {known}")
    sides = (until.left, until.right) if until else ()
    for side in sides:
        if side.value.free:
            index = side.value.free[0]
            raise side.value.place.error(f"a condition compares scalars, but this has the index {index}")
    statements = [*statements, *sides]
    sizes = dict(sizes or {})
    _check_each(statements, sizes)

    wanted = {*outputs, *(x.target.name for x in sides)}
    kept, inputs = needed_for(statements, wanted)
    while repeat > 1 and not wanted >= inputs.keys():  # an iteration's inputs are live out of the last
        wanted |= inputs.keys()
        kept, inputs = needed_for(statements, wanted)
    carried = tuple(x for x in inputs if x in assigned) if repeat > 1 else ()
    if not carried:  # every iteration would give the same
        repeat = 1
    scalars = tuple(x.target.name for x in statements if not x.target.subscripts)
    return ProgramSource(
        tuple(kept),
        outputs,
        inputs,
        carried,
        repeat,
        until,
        tuple(assigned),
        sizes,
        _positional(kept),
        scalars,
    )


def unknown_name(tensor: Tensor, known: Sequence[str], advice: str, is_updated: bool = False) -> EinsumError:
    """Return the error for an input that was not given. `known` are the names that were."""
    from difflib import get_close_matches

    close = get_close_matches(tensor.name, [x for x in known if x != tensor.name], n=1)
    if tensor.is_named_as_index:
        advice = f"the value of an index is index({tensor.name})"
    elif close:
        advice = f"did you mean {_as_written(close[0])}?"
    elif is_updated:
        advice += f", or start it from zeros, as in {tensor.name}[v] = 0 with --size v=8"
    return tensor.place.error(
        f"unknown name {shorten(tensor.name)}: no input or earlier statement gives it; {advice}"
    )


def _as_written(name: str) -> str:
    """Return a name as a program spells it: `h[0].weight` for "h.0.weight"."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", name)


def _positional(statements: Sequence[Statement]) -> frozenset[str]:
    """Return the variables whose integers flow into a subscript."""

    def sources(node: Expression) -> Iterator[str]:
        if isinstance(node, Tensor):
            yield node.name
        elif (function := getattr(node, "function", "")) not in _ENDING_POSITIONS:
            for part in node.parts[function == "where" :]:
                yield from sources(part)

    tensors = [x for each in statements for x in each.tensors if not x.is_plain]
    found = [name for x in tensors for subscript in x.subscripts for name in sources(subscript)]
    values: dict[str, list[Expression]] = {}
    for statement in statements if found else ():
        values.setdefault(statement.target.name, []).append(statement.value)
    for name in found:  # which grows
        found += [x for value in values.pop(name, ()) for x in sources(value)]
    return frozenset(found)


def _check_each(statements: Sequence[Statement], sizes: Mapping[str, int]) -> None:
    for index, size in sizes.items():
        if size >= LARGEST_WHOLE // 2:
            raise EinsumError(f"the size of {shorten(index)!r} must be below 2**63")
    if sizes:
        nodes = (x for each in statements for side in (each.target, each.value) for x in side.walk())
        for index in sorted(sizes.keys() - {x.name for x in nodes if isinstance(x, Index | Size)}):
            raise EinsumError(f"a size is given for {shorten(index)!r}, but no statement has that index")
    seen: set[str] = set()
    for statement in statements:
        require_clear_target(statement, sizes)
        require_clear_sums(statement)
        target = statement.target
        seen.update(x.name for x in statement.tensors)
        is_diagonal = len(set(target.indices)) < len(target.indices)
        if not statement.updates and is_diagonal and target.name in seen:
            raise target.place.error(
                f"it is unclear whether {target} = ... keeps the rest of {target.name}; "
                "change its diagonal with += or -=, or give the diagonal matrix a new name"
            )
        seen.add(target.name)


def needed_for(
    statements: Sequence[Statement], wanted: Collection[str]
) -> tuple[list[Statement], dict[str, Tensor]]:
    """Return the statements that these variables need, and the names read before they are assigned."""
    live, kept = set(wanted), []
    for statement in reversed(statements):
        if statement.target.name in live:
            live.remove(statement.target.name)
            live.update(x.name for x in statement.tensors)
            kept.append(statement)
    kept.reverse()
    inputs: dict[str, Tensor] = {}
    assigned: set[str] = set()
    for statement in kept:
        for tensor in statement.tensors:
            if tensor.name not in assigned:
                inputs.setdefault(tensor.name, tensor)
        assigned.add(statement.target.name)
    return kept, inputs
