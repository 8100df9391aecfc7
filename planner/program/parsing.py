"""Turns Python's syntax tree of a program into `Statement`s, with its loops unrolled."""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence

from ..dtypes import DTYPES
from ..errors import EinsumError
from ..ir.expr import REDUCTIONS
from ..ir.functions import FUNCTIONS
from ..language.binding import MAX_RANK
from ..text import is_past_range, past_range, plural, shorten
from .spelling import spell
from .subscripts import affine_form
from .syntax import (
    Along,
    Condition,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Group,
    Index,
    Literal,
    Reduction,
    Size,
    SourceLocation,
    Statement,
    Tensor,
    Terms,
    constant_of,
)
from .text import MAX_IN_A_ROW, MAX_NESTING, TOO_DEEP, ProgramText

# What a program's loops may unroll to. A transformer of 500 layers fits, and plans in about 13 seconds.
MAX_UNROLLED = 10_000  # statements
_MAX_UNROLLED_NODES = 500_000  # of Python's syntax tree, which is about 1 MB of text

_ARITIES = {name: row.arity for name, row in FUNCTIONS.items() if not (row.symbol or row.is_internal)}
_ARITIES |= dict.fromkeys(("zeros_like", *DTYPES), 1)
_REDUCTIONS = (*REDUCTIONS, "mean", "prod", "any", "all", "argmax", "argmin")
_ALONG = ("softmax", "cumsum")
_OF_ONE_INDEX = ("argmax", "argmin", *_ALONG)
_OF_INDEX = ("index", "size")
_EXCHANGES = ("sym", "antisym")
_CHANGES = {ast.Add: "add", ast.Sub: "subtract"}
_OPERATORS = {
    ast.Pow: "power",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_TESTS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "less",
    "ge": "less_equal",
    "eq": "equal_to",
    "ne": "not_equal",
}
_BRACKETED = "put each comparison in brackets and combine them with & or |, as in (0 < x[i]) & (x[i] < 1)"
_ADVICE = {
    ast.BitXor: "a power is **, and an exclusive or is !=",
    ast.MatMult: "write a product with indices, as in A[i,k] * B[k,j]",
    ast.BoolOp: _BRACKETED,
    ast.Compare: _BRACKETED,
    ast.Not: "write ~ for not",
    ast.IfExp: "write where(condition, a, b)",
    ast.Slice: "give the axis an index, and shift that if need be, as in x[i+1]",
    ast.Tuple: "a group is a whole subscript of plain indices, as in x[t,(h,d)]",
}

Counters = Mapping[str, int]  # the value of each enclosing loop's counter


def parse(text: str, source: str = "") -> tuple[Statement, ...]:
    """Parse a program. `source` names its file in messages.

    >>> (statement,) = parse("y[i] += A[i,k] * x[k] / 2")
    >>> str(statement.target), statement.function, statement.value.divides, statement.value.free
    ('y[i]', 'add', (False, False, True), ('i', 'k'))
    >>> [spell(x.value) for x in parse("for n in range(2): y = h[n].w[i+n]")]
    ['h.0.w[i + 0]', 'h.1.w[i + 1]']
    """
    program = ProgramText(text, source)
    # The whole count comes first, so that too long a loop is refused before anything is built.
    unrolled = list(_Unroller(program).unrolled(program.body, {}))
    if not unrolled:
        raise EinsumError(f"{source or 'the program'} has no statement; write one like y[i] = A[i,k] * x[k]")
    return tuple(_Parser(program, counters).statement(node) for node, counters in unrolled)


def parse_condition(text: str, source: str) -> Condition:
    program = ProgramText(text, source)
    match program.body:
        case [ast.Expr(ast.Compare(left, [comparison], [right]))] if type(comparison) in _COMPARISONS:
            sides = [
                Statement(Tensor(program.place(node), name), None, _Parser(program, {}).expression(node))
                for name, node in (("the condition's left side", left), ("the condition's right side", right))
            ]
            texts = tuple(
                program.typed_as(x) if side.tensors else "" for x, side in zip((left, right), sides)
            )
            return Condition(sides[0], _COMPARISONS[type(comparison)], sides[1], text.strip(), texts)
    raise EinsumError(f"{source} takes one comparison, such as 'change < 1e-9', not {shorten(text)!r}")


class _Unroller:
    """Lists a text's statements in the order in which they run, up to the limits on what loops make."""

    def __init__(self, text: ProgramText) -> None:
        self._text = text
        self._statements = self._nodes = 0
        self._sizes: dict[ast.stmt, int] = {}

    def unrolled(self, body: Sequence[ast.stmt], counters: Counters) -> Iterator[tuple[ast.stmt, Counters]]:
        for node in body:
            if not isinstance(node, ast.For):
                yield node, counters
                continue
            name, values = _Parser(self._text, counters).loop(node)
            for value in values:
                self._count(node)
                yield from self.unrolled(node.body, {**counters, name: value})

    def _count(self, loop: ast.For) -> None:
        """Count one iteration of a loop. An inner loop's header counts too, so that empty ones end."""
        if loop not in self._sizes:
            own = (x.iter if isinstance(x, ast.For) else x for x in loop.body)
            self._sizes[loop] = sum(1 for x in own for _ in ast.walk(x))
        self._statements += sum(not isinstance(x, ast.For) for x in loop.body)
        self._nodes += self._sizes[loop]
        if self._statements > MAX_UNROLLED or self._nodes > _MAX_UNROLLED_NODES:
            raise self._text.place(loop).error(
                f"the loops unroll to more than the limit of {MAX_UNROLLED:,} statements "
                "or about 1 MB of text; "
                "iterate with --repeat, or sum over an index"
            )


class _Parser:
    """A converter of one statement to our syntax tree, which rejects every node outside the language."""

    def __init__(self, text: ProgramText, counters: Counters) -> None:
        self._text, self._counters = text, counters
        self._in_brackets = False  # where a bare name is an index
        self._index_names: set[str] = set()  # the statement's, for the advice on an unknown name

    def loop(self, node: ast.For) -> tuple[str, range]:
        """Return a loop's counter, and its values."""
        match node:
            case ast.For(
                ast.Name() as counter, ast.Call(ast.Name("range"), [_, *_] as bounds, []), _, []
            ) if len(bounds) <= 3:
                name, numbers = self._text.typed_as(counter), list(map(self._whole, bounds))
                if name in self._counters:
                    raise self._text.error(
                        counter, "counts an enclosing loop already; give this one another name"
                    )
                if numbers[2:] == [0]:
                    raise self._text.error(bounds[2], "is a step of 0")
                return name, range(*numbers)
        raise self._text.error(node, "is no loop of the language; write for n in range(6):")

    def _whole(self, node: ast.expr) -> int:
        form = affine_form(self.expression(node), {})
        if form is None or form.steps:
            raise self._text.error(node, "must be a whole number, made of numbers and the counters of loops")
        return form.offset

    def statement(self, node: ast.stmt) -> Statement:
        slices = (x.slice for x in ast.walk(node) if isinstance(x, ast.Subscript))
        names = (x for inside in slices for x in getattr(inside, "elts", [inside]) if isinstance(x, ast.Name))
        self._index_names = set(map(self._text.typed_as, names))
        match node:
            case ast.Assign([target], value):
                return Statement(self._target(target), None, self.expression(value))
            case ast.AugAssign(target, operator, value) if type(operator) in _CHANGES:
                return Statement(self._target(target), _CHANGES[type(operator)], self.expression(value))
        raise self._text.error(node, "is no statement; write NAME[INDICES] = ..., += ... or -= ...")

    def _target(self, node: ast.expr) -> Tensor:
        target = self._tensor(node, 0)
        if target.name in self._counters:
            raise self._text.error(node, "is the counter of a loop, and cannot be assigned")
        return target

    def _tensor(self, node: ast.expr, depth: int) -> Tensor:
        place = self._text.place(node)
        if not isinstance(node, ast.Subscript):
            name = self._name(node)
            return Tensor(place, name, is_named_as_index=name in self._index_names)
        nodes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if len(nodes) > MAX_RANK:
            raise self._text.error(node, f"has {len(nodes)} indices; an array has {MAX_RANK} at most")
        name, outside = self._name(node.value), self._in_brackets
        self._in_brackets = True
        subscripts = tuple(self._subscript(x, depth) for x in nodes)
        self._in_brackets = outside
        return Tensor(place, name, subscripts, tuple(map(spell, subscripts)))

    def _name(self, node: ast.expr) -> str:
        """Return a variable's name. That of `h[n].weight` is "h.3.weight" where n is 3."""
        parts: list[str] = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            parts.append(
                self._text.attribute_of(node)
                if isinstance(node, ast.Attribute)
                else str(self._whole(node.slice))
            )
            node = node.value
        if not isinstance(node, ast.Name):
            raise self._text.error(node, "is no tensor; write a name with its indices, as in A[i,j]")
        return ".".join([self._text.typed_as(node), *reversed(parts)])

    def _subscript(self, node: ast.expr, depth: int) -> Expression:
        if not isinstance(node, ast.Tuple):
            return self.expression(node, depth + (not isinstance(node, ast.Name)))
        names = self._indices(node.elts)
        if not names or len(set(names)) < len(names):
            raise self._text.error(node, "is no group; write distinct indices, as in (h,d)")
        members = tuple(Index(self._text.place(x), name) for x, name in zip(node.elts, names))
        return Group(self._text.place(node), members)

    def _indices(self, nodes: Sequence[ast.expr]) -> tuple[str, ...]:
        """Return index names as typed. Python's own would normalise a subscript or a ligature to letters."""
        for node in nodes:
            if not isinstance(node, ast.Name):
                raise self._text.error(node, "is no index; an index is a name")
            if self._text.typed_as(node) in self._counters:
                raise self._text.error(node, "is the counter of a loop, and so a number and no index")
        return tuple(map(self._text.typed_as, nodes))

    def expression(self, node: ast.expr, depth: int = 0) -> Expression:
        place = self._text.place(node)
        if depth > MAX_NESTING:
            raise place.error(TOO_DEEP)

        def inner(part: ast.expr) -> Expression:
            return self.expression(part, depth + 1)

        match node:
            case ast.Constant(int() | float() | complex() as value) if not isinstance(value, bool):
                typed = self._text.typed_as(node)
                if value.real > sys.float_info.max if isinstance(value, int) else is_past_range(typed):
                    raise place.error(str(past_range(typed)))
                return Literal(place, constant_of(value))
            case ast.Constant(True | False | None) if self._in_brackets:
                raise self._text.error(node, "is a keyword of Python, and so no index; rename it")
            case ast.Name() if (name := self._text.typed_as(node)) in self._counters:
                return Literal(place, self._counters[name])
            case ast.Name() if self._in_brackets:
                return Index(place, self._text.typed_as(node))
            case ast.Name() | ast.Subscript() | ast.Attribute():
                return self._tensor(node, depth)
            case ast.UnaryOp(ast.UAdd(), operand):
                return inner(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return _product(place, [Literal(place, -1), inner(operand)], [False, False])
            case ast.UnaryOp(ast.Invert(), operand):
                return FunctionCall(place, "invert", (inner(operand),))
            case ast.BinOp(_, ast.Add() | ast.Sub()):
                parts, subtracted = self._chain(node, ast.Add, ast.Sub)
                return Terms(place, tuple(map(inner, parts)), tuple(subtracted))
            case ast.BinOp(_, ast.Mult() | ast.Div()):
                parts, divides = self._chain(node, ast.Mult, ast.Div)
                return _product(place, list(map(inner, parts)), divides)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                call = FunctionCall(place, _OPERATORS[type(operator)], (inner(left), inner(right)))
                # A subscript such as `i + 2 ** n`, with a loop's counter, is a plain shift.
                folded = affine_form(call, {}) if self._in_brackets else None
                return Literal(place, folded.offset) if folded and not folded.steps else call
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                sides, kind = (inner(left), inner(right)), _COMPARISONS[type(comparison)]
                return FunctionCall(place, _TESTS[kind], sides[::-1] if kind in ("gt", "ge") else sides)
            case ast.Call(ast.Name(function), [first, *others], []):
                return self._call(place, function, first, others, depth)
            case ast.BinOp(_, operator):
                advice = _ADVICE.get(type(operator), "use + - * / // % ** & or |")
                raise self._text.error(node, f"is not allowed; {advice}")
        found = _ADVICE.get(type(node.op if isinstance(node, ast.UnaryOp) else node))
        raise self._text.error(node, f"is not part of the language{f'; {found}' if found else ''}")

    def _chain(self, node: ast.expr, plain: type, inverse: type) -> tuple[list[ast.expr], list[bool]]:
        """Flatten `a + b - c` into its parts, and return them with whether `inverse` stands before each."""
        place, parts, inverted = self._text.place(node), [], []
        while isinstance(node, ast.BinOp) and isinstance(node.op, plain | inverse):
            parts.append(node.right)
            inverted.append(isinstance(node.op, inverse))
            node = node.left
        if len(parts) >= MAX_IN_A_ROW:
            raise place.error(TOO_DEEP)
        return [node, *reversed(parts)], [False, *reversed(inverted)]

    def _call(
        self, place: SourceLocation, function: str, node: ast.expr, others: list[ast.expr], depth: int
    ) -> Expression:
        if function in _OF_INDEX:
            if others:
                raise place.error(f"{function} takes one index, as in {function}(k)")
            (name,) = self._indices([node])
            return Size(place, name) if function == "size" else Index(place, name, is_bare=False)
        first = self.expression(node, depth + 1)
        if function in _ARITIES:
            if len(others) + 1 != _ARITIES[function]:
                raise place.error(f"{function} takes {plural(_ARITIES[function], 'argument')}")
            return FunctionCall(place, function, (first, *(self.expression(x, depth + 1) for x in others)))
        if function in _OF_ONE_INDEX and len(others) != 1:
            raise place.error(f"{function} takes one index, as in {function}(A[i,k], k)")
        if function in _ALONG:
            return Along(place, function, first, self._reduced(place, function, first, others)[0])
        if function in _REDUCTIONS:
            return Reduction(place, function, first, self._reduced(place, function, first, others))
        if function in _EXCHANGES:
            return Exchange(place, first, self._partners(place, function, first, others), function != "sym")
        functions = [x for x in _ARITIES if x not in DTYPES]
        known = ", ".join([*functions, *_REDUCTIONS, *_ALONG, *_OF_INDEX, *_EXCHANGES])
        raise place.error(f"unknown function {shorten(function)!r}; there are {known}, and each dtype")

    def _reduced(
        self, place: SourceLocation, function: str, inner: Expression, nodes: list[ast.expr]
    ) -> tuple[str, ...]:
        of_two = f"; {function}imum(a, b) compares two values" if function in ("max", "min") else ""
        if not nodes or not all(isinstance(node, ast.Name) for node in nodes):
            raise place.error(f"{function} takes the indices to reduce, as in {function}(A[i,k], k){of_two}")
        indices = self._indices(nodes)
        for position, (index, node) in enumerate(zip(indices, nodes)):
            if index in indices[:position]:
                raise self._text.place(node).error(f"{function} names the index {index} twice")
            if index not in inner.free:
                advice = inner.advice_on_bare(index) or of_two
                raise self._text.place(node).error(f"what {function} reduces has no index {index}{advice}")
        return indices

    def _partners(
        self, place: SourceLocation, function: str, inner: Expression, nodes: list[ast.expr]
    ) -> dict[str, str]:
        groups = [node.elts for node in nodes if isinstance(node, ast.Tuple)]
        groups = groups if len(groups) == len(nodes) else [nodes]
        if not groups or any(len(group) != 2 for group in groups):
            raise place.error(f"write {function}(e, i, j), or {function}(e, (i, j), (a, b)) for two pairs")
        partners: dict[str, str] = {}
        for group in groups:
            first, second = self._indices(group)
            if first == second or first in partners or second in partners:
                raise self._text.place(group[0]).error(f"{function} names an index twice")
            if first not in inner.free and second not in inner.free:
                raise self._text.place(group[0]).error(
                    f"what {function} takes has no index {first} or {second}"
                )
            partners |= {first: second, second: first}
        return partners


def _product(place: SourceLocation, parts: list[Expression], divides: list[bool]) -> Factors:
    """Return a product, with each bracketed product in it flattened unless it is a denominator."""
    factors: list[Expression] = []
    flat: list[bool] = []
    for part, is_denominator in zip(parts, divides):
        if isinstance(part, Factors) and not is_denominator:
            factors += part.factors
            flat += part.divides
        else:
            factors.append(part)
            flat.append(is_denominator)
    if len(factors) > MAX_IN_A_ROW:
        raise place.error(TOO_DEEP)
    return Factors(place, tuple(factors), tuple(flat))
