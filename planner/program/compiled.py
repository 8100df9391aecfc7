"""Compiles a program for its inputs' shapes into graphs: a setup, the loop bodies and a final phase."""

import operator
from cmath import isnan
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple, TypeVar

from ..dtypes import is_complex, is_integral
from ..errors import EinsumError, NotConverged
from ..ir.graph import Graph, needed_nodes, subgraph
from ..ir.network import Operand
from ..ir.ops import Contract, MapReduce
from ..options import Options
from ..promotion import dtype_towards, promote, result_dtype, widened_for
from ..ranges import SAFE_IN_INT64, Range, asks_for_wrapping, guarded_dtypes
from ..text import plural
from .builder import StoragePolicy
from .formulas import Number, common_dtype
from .integers import require_within
from .lowering import StatementLowering
from .source import ProgramSource, needed_for
from .spelling import spell
from .syntax import Tensor
from .values import (
    BoundOp,
    ProductPath,
    RangeGuard,
    Read,
    Value,
    ValueTable,
    graph_of,
    needed,
    readers_of,
)
from .variables import Variable, Variables

T = TypeVar("T")

# A loop-invariant value stays in the loop if it is past this size, or half of the memory limit; if it has so
# many times the bytes of each input; and if each element is a sum of at most so many terms. None is measured.
_LEAST_UNHOISTED_BYTES, _UNHOISTED_GROWTH, _MOST_UNHOISTED_TERMS = 1 << 30, 4, 1024
# Iterations differ only while a loop-carried variable's dtype or shape changes, as when an integer is halved.
_MAX_BODIES = 12


class StoredNumber(NamedTuple):
    """A loop-carried input that was given as a number. It changes, so it is stored in a 0-d array."""

    dtype: str


class CarriedArray(NamedTuple):
    """An array that one iteration leaves for the next, with the dtype that statements see."""

    array: Operand
    dtype: str


ProgramInput = Operand | Number | StoredNumber
LoopState = tuple[tuple[str, ProgramInput | CarriedArray], ...]  # the loop-carried variables' types


class Phase(NamedTuple):
    """One graph of a program. Its inputs are named as the values that live between the graphs."""

    graph: Graph
    makes: dict[str, str]  # the graph's output for each value that outlives it
    origins: dict[str, str]  # the statement that each node comes from

    def results(self, outputs: Mapping[str, T]) -> dict[str, T]:
        """Return the graph's outputs under the program's names for them."""
        return {name: outputs[output] for name, output in self.makes.items()}


class SavedDecisions(NamedTuple):
    """The decisions that a saved plan makes for a program's graphs."""

    plans: dict[int, str]  # as JSON, by each phase's `id`. Empty if the graphs must be planned again
    on_device: frozenset[str] | None  # the values that stay there between graphs, if the plans hold
    memory_limit: int | None


class CompiledProgram:
    """A program as graphs. Compiling reads no data, and raises every error that shapes and dtypes can show.

    The `setup` runs first, if there is loop-invariant work. Then come `body(0)`, `body(1)` and so on. Last
    comes the `final_phase`, which makes the outputs. It is the last iteration itself, unless a condition
    decides which one is the last: then it only copies.

    >>> from triton_einsum.planner.program.parsing import parse
    >>> from triton_einsum.planner.program.source import program_of
    >>> program = program_of(parse("B[i,j] = A[k,i] * A[k,j]; x[i] = B[i,j] * x[j]"), ["x"], repeat=9)
    >>> inputs = {"A": Operand((4, 3), "float32"), "x": Operand((3,), "float32")}
    >>> compiled = CompiledProgram(program, inputs, Options())
    >>> for each in (compiled.setup, compiled.body(0), compiled.final_phase(8)):
    ...     print([(str(x.op), x.reads) for x in each.graph.nodes], each.makes)
    [('ki,kj->ij', ('A', 'A'))] {'value 1': 'value 1'}
    [('ij,j->i', ('value 1', 'x'))] {'x': 'value 2'}
    [('ij,j->i', ('value 1', 'x'))] {'x': 'value 2'}
    """

    def __init__(
        self,
        program: ProgramSource,
        inputs: Mapping[str, ProgramInput],
        options: Options,
        out_dtype: str | None = None,
        dtype: str | None = None,
        saved_paths: Sequence[ProductPath] = (),
    ) -> None:
        """Compile a program, with each input array cast to `dtype`.

        Each output is rounded to `out_dtype`, and nothing before it is rounded to a half or a narrower type.
        `saved_paths` are the `product_paths` of an earlier run, to follow instead of searching.
        """
        self.program, self._options, self.out_dtype, self.dtype = program, options, out_dtype, dtype
        dtypes = [x.dtype for x in inputs.values() if isinstance(x, Operand)]
        result_dtype(dtypes, dtype)  # refuses one that would drop fractions or imaginary parts
        self.wraps_outputs = asks_for_wrapping(dtype, out_dtype, dtypes)
        self.stored_numbers = {name for name, x in inputs.items() if isinstance(x, StoredNumber)}
        self.body_iterations = program.repeat if program.until else program.repeat - 1  # at most
        self._repeats = program.repeat > 1
        # A cast to uint64 asks for all of its range, as an input of that dtype does.
        self.guarded = guarded_dtypes(
            [*dtypes, *(x.function for x in program.calls if x.function == "uint64")]
        )
        self._values = ValueTable(self.guarded)
        self._values.saved_paths, self.product_paths = saved_paths, self._values.paths
        self.inputs = inputs
        self.saved: SavedDecisions | None = None  # set by `program_from_json`
        self._fixed = {name: x for name, x in inputs.items() if name not in program.carried}
        self._hoisted: dict[Value, None] = {}  # the loop-invariant values that iterations read
        self._hoisted_guards: dict[RangeGuard, None] = {}  # those whose scalars are loop-invariant
        self._masked = _masked_kinds(program)
        self.bodies: list[Phase] = []
        self._states: list[LoopState] = [tuple((name, _nameless(inputs[name])) for name in program.carried)]
        self._cycle_start: int | None = None  # the index of the body that follows the last of `bodies`
        self._ends: list[Variables] = []  # the variables after each of `bodies`
        self._lower_bodies()
        if program.until:
            self.final_phases = [self._copy_phase(variables) for variables in self._ends]
        else:
            variables = self._lower_iteration(
                self._states[self._body_index(self.body_iterations)], is_last=True
            )
            self.final_phases = [self._phase(variables, program.outputs, is_last=True)]
        roots = list(self._hoisted)
        self.setup = (
            self._graph({x.name: x for x in roots}, lambda _: False, self._hoisted_guards)
            if roots or self._hoisted_guards
            else None
        )

    @property
    def numbers(self) -> dict[str, tuple[complex, str]]:
        """The constants that the graphs read as inputs, with their dtypes."""
        return self._values.numbers

    @property
    def phases(self) -> list[Phase]:
        """Every graph that may run, in order."""
        return [*([self.setup] if self.setup else []), *self.bodies, *self.final_phases]

    def keeps_dtype(self, name: str, dtype: str) -> bool:
        """Return whether an input is exempt from `dtype` and `out_dtype`, as a subscript's integers are."""
        return name in self.program.positional and is_integral(dtype)

    def least_axis_indexed_by(self, name: str) -> int | None:
        """Return the size of the shortest axis whose computed positions depend on an input."""
        sizes = []
        for graph, _, _ in self.phases:
            for output, requirement in graph.guards:
                is_read = any(name in x.reads for x in needed_nodes(graph.nodes, [output]))
                if requirement.is_position and is_read:
                    sizes.append(requirement.positions or 0)
        return min(sizes, default=None)

    def options_for(self, phase: Phase, options: Options) -> Options:
        """Return the options with which to plan a phase: its number of runs, and its saved plan."""
        options = options.repeated(self.runs_of(phase))
        if not self.saved:
            return options
        if not self.saved.plans:
            options = options._replace(memory_limit=options.memory_limit or self.saved.memory_limit)
        return options._replace(saved_plan=self.saved.plans.get(id(phase)))

    def spelled(self, names: Collection[str]) -> list[str]:
        """Return the statements and numbers that make these variables, as text. Checkpoints store it."""
        statements, _ = needed_for(self.program.statements, names)
        read = {tensor.name for x in statements for tensor in x.tensors}
        numbers = [
            f"{name} is {x.value}"
            for name, x in self._fixed.items()
            if isinstance(x, Number) and name in read
        ]
        rounding = [f"outputs are {self.out_dtype}"] if self.out_dtype else []
        casting = [f"inputs are {self.dtype}"] if self.dtype else []
        return [
            *casting,
            *rounding,
            *numbers,
            *(f"the size of {index} is {size}" for index, size in sorted(self.program.sizes.items())),
            *(f"{x.target} {x.function or 'is'} {spell(x.value)}" for x in statements),
        ]

    def body_counts(self) -> dict[int, int]:
        """Return the most times that each of `bodies` runs, by its index."""
        count, start = self.body_iterations, self._cycle_start
        if start is None:
            return dict.fromkeys(range(count), 1)
        period = len(self.bodies) - start
        return {
            index: len(range(index, count, period)) if index >= start else 1
            for index in range(len(self.bodies))
        }

    def runs_of(self, phase: Phase) -> int:
        """Return the most times that a phase runs."""
        counts = (count for index, count in self.body_counts().items() if self.bodies[index] is phase)
        return next(counts, 1)

    def body(self, number: int) -> Phase:
        """Return the body of the iteration with this number, counted from 0."""
        return self.bodies[self._body_index(number)]

    def final_phase(self, done: int) -> Phase:
        """Return the phase that makes the outputs after `done` iterations of the bodies."""
        return self.final_phases[self._body_index(done - 1) if self.program.until else 0]

    def unrolled(self) -> Phase:
        """Return all iterations as one graph, as a backward pass needs. Its `makes` has the outputs."""
        if self.program.until:
            raise EinsumError("--until leaves the count of iterations open; give a gradient --repeat alone")
        count = self.body_iterations
        phases = [*filter(None, [self.setup]), *map(self.body, range(count)), self.final_phase(count)]
        if len(phases) == 1:
            return phases[0]
        arrays: dict[str, Operand] = {}
        nodes, guards, origins = [], [], {}
        latest: dict[str, str] = {}  # the node that holds each value which lives between graphs
        for number, (graph, makes, own_origins) in enumerate(phases):
            arrays = dict(graph.inputs) | arrays  # a loop-carried input is as its first reader sees it
            names = latest | {x.name: f"{x.name} of graph {number}" for x in graph.nodes}
            for node in graph.nodes:
                reads = tuple(names.get(x, x) for x in node.reads)
                nodes.append(node._replace(name=names[node.name], reads=reads))
                origins[names[node.name]] = own_origins[node.name]
            guards += [(names[output], requirement) for output, requirement in graph.guards]
            latest |= {name: names[output] for name, output in makes.items()}
        outputs = {name: latest[name] for name in self.program.outputs}
        graph = subgraph(nodes, (*outputs.values(), *dict(guards)), arrays)
        return Phase(graph._replace(guards=tuple(guards)), outputs, origins)

    def advance(
        self,
        run: Callable[[Phase], None],
        fetch: Callable[[str], complex],
        done: int = 0,
        finished: Callable[[int], None] = lambda _: None,
        tested: Callable[[int, Sequence[complex]], None] = lambda *_: None,
    ) -> int:
        """Run everything before the final phase, and return the number of iterations.

        The first `done` iterations are skipped. `run` runs a phase and keeps its results, and `fetch` reads a
        scalar from those by name. `finished` is told the count after each iteration that another may follow.
        `tested` is told the count and the condition's sides, after each iteration of a loop that has one.
        """
        until, sides = self.program.until, []
        if self.setup:
            run(self.setup)
        while done < self.body_iterations:
            run(self.body(done))
            done += 1
            sides = [fetch(name) for name in self.program.tested]
            if until:
                tested(done, sides)
            if until and any(map(isnan, sides)):
                raise NotConverged(f"a side of {until.text} is NaN after {plural(done, 'iteration')}")
            if until and getattr(operator, until.comparison)(*sides):
                return done
            finished(done)
        if until:
            found = f" (its sides are {sides[0]:.3g} and {sides[1]:.3g})" if sides else ""
            raise NotConverged(f"{until.text} is still false after {plural(done, 'iteration')}{found}")
        return done

    def _body_index(self, number: int) -> int:
        start = self._cycle_start
        if start is None or number < start:
            return number
        return start + (number - start) % (len(self.bodies) - start)

    def _lower_bodies(self) -> None:
        """Lower one iteration after another, until the loop-carried variables' types repeat."""
        program = self.program
        live_out = [*program.carried, *(program.outputs if program.until else ()), *program.tested]
        while len(self.bodies) < self.body_iterations:
            if len(self.bodies) == _MAX_BODIES:
                changing = next(name for name, x in self._states[-1] if (name, x) not in self._states[-2])
                raise program.inputs[changing].place.error(f"{changing} changes its shape in every iteration")
            variables = self._lower_iteration(self._states[-1], is_last=False)
            self._ends.append(variables)
            self.bodies.append(self._phase(variables, list(dict.fromkeys(live_out)), is_last=False))
            state = tuple((name, self._described(variables[name])) for name in program.carried)
            if state in self._states:
                self._cycle_start = self._states.index(state)
                return
            self._states.append(state)

    def _lower_iteration(self, state: LoopState, is_last: bool) -> Variables:
        """Lower each statement once, and return the variables afterwards."""
        variables, statements = Variables(), self.program.statements
        for name, x in (*self._fixed.items(), *state):
            variables[name] = x if isinstance(x, Number) else self._given(name, x)
        last_read = {tensor.name: place for place, x in enumerate(statements) for tensor in x.tensors}
        for place, statement in enumerate(statements):
            target = statement.target
            self._values.origin = f"{target.place.line}: {target}"
            # Each statement is needed, so one whose variable no later statement reads makes an output.
            is_output = is_last and last_read.get(target.name, place) <= place
            policy = StoragePolicy(wraps=bool(self.dtype), is_output=is_output)
            variables[target.name] = StatementLowering(
                statement, variables, self._values, self._options, self._repeats, policy, self.program.sizes
            ).assigned()
            if target.name in self.program.tested and is_complex(_array_of(variables[target.name]).dtype):
                raise target.place.error("a condition compares real numbers; take abs or real first")
        return variables

    def _given(self, name: str, given: Operand | StoredNumber | CarriedArray) -> Variable:
        """Return the variable for an input or a loop-carried array, in the dtype that statements see."""
        varies = name not in self._fixed
        if isinstance(given, CarriedArray):
            value = self._values.given(name, given.array, varies)
            if given.dtype in self.guarded and value.array.dtype == "int64":
                value.range = SAFE_IN_INT64  # the last iteration's guards ensure it
            return Variable.whole(value).seen_as(given.dtype)
        is_number = isinstance(given, StoredNumber)
        array = given if isinstance(given, Operand) else Operand((), given.dtype)
        variable = Variable.whole(self._values.given(name, array, varies, is_number))
        if self.keeps_dtype(name, array.dtype):
            return variable
        dtype = array.dtype if is_number else self.dtype or array.dtype
        if promote([array.dtype, dtype]) != dtype:
            variable = self._narrowed(name, variable, dtype)
        return variable.seen_as(widened_for(self.out_dtype, dtype))

    def _narrowed(self, name: str, variable: Variable, dtype: str) -> Variable:
        """Store an input in a dtype that may round it or wrap it."""
        read = _read_of(variable)
        self._values.origin = f"a copy of {name}"
        return Variable.whole(self._values.shared(BoundOp.of((read,), read.labels, dtype)).value)

    def _described(self, variable: Variable | Number) -> ProgramInput | CarriedArray:
        """Return a variable's type for the next iteration. Where it can be, that is a plain input's."""
        if isinstance(variable, Number):
            return variable
        if variable.value.is_number:
            return StoredNumber(variable.value.array.dtype)
        array = _array_of(variable)
        is_like_an_input = not variable.seen and self.dtype in (None, array.dtype)
        return array if is_like_an_input else CarriedArray(array, variable.dtype)

    def _copy_phase(self, variables: Variables) -> Phase:
        """Return the phase that copies the outputs from where the last iteration left them."""
        left = Variables()
        for name in self.program.outputs:
            view = self._view(variables[name])
            value = self._values.given(name, _array_of(view), varies=True)
            left[name] = Variable.whole(value).seen_as(view.dtype)
        return self._phase(left, self.program.outputs, is_last=True)

    def _phase(self, variables: Variables, names: Sequence[str], is_last: bool) -> Phase:
        """Return the phase that makes these variables, and hoist the loop-invariant values that it reads.

        Each name gets a value of its own. In the final phase no node reads that value, since it may go to a
        pipe.
        """

        def is_given(value: Value) -> bool:
            is_hoisted = self._repeats and not (value.varies or self._is_better_fused(value))
            return value.definition is None or is_hoisted

        views = {name: self._view(variables[name]) for name in names}
        made = [x for x in needed([x.value for x in views.values()], is_given) if not is_given(x)]
        readers = readers_of(made)
        readers.update(x.value for x in views.values())
        roots: dict[str, Value] = {}
        for name, view in views.items():
            value = view.value
            is_taken = readers[value] > 1 if is_last else value in roots.values()
            stored = view.seen_as(value.array.dtype)
            dtype = (self.out_dtype or view.dtype) if is_last else stored.dtype
            if is_given(value) or is_taken or dtype != stored.dtype or stored != Variable.whole(value):
                value = self._copy(name, view, dtype)
            roots[name] = value
        guards = _guards(list(roots.values()), is_given)
        self._hoisted_guards |= dict.fromkeys(x for x in guards if is_given(x.scalar))
        wanted = [*roots.values(), *(x.scalar for x in guards if not is_given(x.scalar))]
        self._hoisted |= dict.fromkeys(x for x in needed(wanted, is_given) if is_given(x) and x.definition)
        return self._graph(roots, is_given)

    def _is_better_fused(self, value: Value) -> bool:
        """Return whether a loop-invariant value is too large to keep, and cheap to compute in each iteration.

        A kernel matrix of many points is such a value. Inside the loop, fusion never stores it.
        """
        size, limit = value.array.bytes, self._options.memory_limit
        if value.definition is None or size <= min(_LEAST_UNHOISTED_BYTES, (limit or inf) / 2):
            return False
        largest = max((x.bytes for x in self.inputs.values() if isinstance(x, Operand)), default=0)
        terms = prod(value.definition.op.extents) // prod(value.array.shape)
        return size > _UNHOISTED_GROWTH * largest and terms <= _MOST_UNHOISTED_TERMS

    def _view(self, variable: Variable | Number) -> Variable:
        """Return a variable as it is, and a number as a 0-d array."""
        if isinstance(variable, Number):
            return Variable.whole(self._values.number(variable.value, common_dtype([variable])).value)
        return variable

    def _copy(self, name: str, view: Variable, dtype: str) -> Value:
        """Return a value of its own for a variable, in this dtype. One that may not fit gets a guard."""
        read, held = _read_of(view), view.value.array.dtype
        self._values.origin = f"a copy of {name}"
        layout = tuple(x if x in read.labels else None for x in _letters(len(view.shape)))
        if dtype == self.out_dtype != held:
            bound = BoundOp.of((read,), layout, dtype_towards(dtype, held, chosen=False), out_dtype=dtype)
        else:
            bound = BoundOp.of((read,), layout, dtype)
        copy = self._values.unshared(bound)
        copy.varies = True  # it is never hoisted, even if its source is loop-invariant
        if dtype in self.guarded and not (self.wraps_outputs or view.value.bounds.within(Range.of(dtype))):
            failure = f"{name} does not fit {dtype}; add --dtype int64, or --dtype {dtype} to let it wrap"
            require_within(self._values, copy, read, Range.of(dtype), failure)
        return copy

    def _graph(
        self, roots: Mapping[str, Value], is_given: Callable[[Value], bool], more: Collection[RangeGuard] = ()
    ) -> Phase:
        """Return the phase that makes the roots, and checks their guards and `more`."""
        guards = [x for x in _guards(list(roots.values()), is_given, more) if not is_given(x.scalar)]
        values = [*roots.values(), *(x.scalar for x in guards)]
        origins = {x.name: x.origin for x in needed(values, is_given)}
        graph = graph_of(values, is_given)
        nodes = tuple(
            x._replace(op=x.op.replace(masked=True)) if type(x.op) in self._masked else x for x in graph.nodes
        )
        graph = graph._replace(nodes=nodes, guards=tuple((x.scalar.name, x.requirement) for x in guards))
        return Phase(graph, {name: x.name for name, x in roots.items()}, origins)


def _guards(
    roots: Sequence[Value], is_given: Callable[[Value], bool], more: Collection[RangeGuard] = ()
) -> list[RangeGuard]:
    """Return the guards of every value that is made for these roots and for `more`, in the values' order."""
    made = (x for x in needed([*roots, *(x.scalar for x in more)], is_given) if not is_given(x))
    return list(dict.fromkeys([*(guard for x in made for guard in x.guards), *more]))


def _masked_kinds(program: ProgramSource) -> tuple[type, ...]:
    """Return the kinds of op whose gradients must keep out the NaN of a branch that `where` has not taken.

    For a product that costs two more passes. They are spent where a condition reads data, as a test for gaps
    does, and not for a mask of indices.
    """
    conditions = [x.arguments[0] for x in program.calls if x.function == "where"]
    reads_data = any(isinstance(x, Tensor) for condition in conditions for x in condition.walk())
    return (MapReduce, Contract) if reads_data else (MapReduce,) if conditions else ()


def _letters(count: int) -> list[str]:
    return [chr(ord("a") + axis) if axis < 26 else f"axis{axis}" for axis in range(count)]


def _read_of(variable: Variable) -> Read:
    return variable.read(_letters(len(variable.shape)))


def _array_of(variable: Variable | Number) -> Operand:
    if isinstance(variable, Number):
        return Operand((), common_dtype([variable]))
    return Operand(variable.shape, variable.value.array.dtype)


def _nameless(given: ProgramInput) -> ProgramInput:
    return given._replace(name="") if isinstance(given, Operand) else given
