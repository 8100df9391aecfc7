"""Lowers one statement to values."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from math import prod

from ..dtypes import HALF_TYPES, is_complex, is_integral, real
from ..ir.window import Affine
from ..options import Options
from ..promotion import as_float, promote
from ..ranges import Range, is_narrow
from .builder import Factor, FormulaBuilder, StoragePolicy, product_dtype
from .calls import called, cast
from .checks import kept_in_factors
from .formulas import Formula, Item, Number, common_dtype, expr_of, labels_in, reads_of, renamed
from .indexing import Access, access_of, axis_labels, index_values, placed, read_of, updated
from .integers import ranges_in
from .products import contracted
from .reductions import cumulative_sum, position_of_extreme, product_over, softmax, widened
from .subscripts import index_space
from .syntax import (
    Along,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Index,
    Literal,
    Reduction,
    Size,
    SourceLocation,
    Statement,
    Tensor,
    Terms,
)
from .values import BoundOp, Read, ValueTable
from .variables import Variable, Variables

# A sum holds two of its terms at once, and adds each further one into those. Not measured.
_MOST_TEMPORARIES = 2
_LEAST_TEMPORARY_BYTES = 1 << 20  # a smaller term is not worth a launch of its own


class StatementLowering:
    """Lowers one statement to values.

    In `y[i] = A[i,k] * x[k] + exp(b[i])`, the first term becomes a `Contract`, which is stored. The second
    stays a `Formula`, and so does their sum, until it is assigned. Then one `MapReduce` reads the product and
    b.
    """

    def __init__(
        self,
        statement: Statement,
        variables: Variables,
        values: ValueTable,
        options: Options,
        repeats: bool,
        policy: StoragePolicy,
        sizes: Mapping[str, int],
    ) -> None:
        """Start a statement. `repeats` is True if the program has several iterations.

        `sizes` has the indices whose sizes the user has named.
        """
        self._statement, self._variables, self._options = statement, variables, options
        tensors = statement.tensors
        self._space = space = index_space(statement, variables.shapes(tensors), sizes)
        # Where all subscripts are lone indices, a target is as large as its terms, and they broadcast.
        self._is_plain = all(x.is_plain for x in (statement.target, *tensors)) and sizes.keys().isdisjoint(
            space.ranges
        )
        sized = [index for index, values in space.ranges.items() if len(values) != 1]
        self._builder = FormulaBuilder(
            values, statement.target.free, sized, repeats, policy, options.memory_limit
        )
        self._known: dict[tuple[Expression, frozenset[str], str], Item] = {}  # an exchange may ask twice

    def assigned(self) -> Variable | Number:
        """Return what the target names after the statement."""
        target, function, expression = self._statement
        is_whole = target.is_plain and all(
            len(self._space.ranges[x]) == self._space.sizes.get(x) for x in target.free
        )
        if self._statement.updates and not is_whole:
            old = self._variables[target.name]
            assert isinstance(old, Variable)
            item = self._item(expression, target.free)
            variable = updated(self._builder, old, self._written(target, old), function, item, target)
        else:
            found = self._whole_target()
            if isinstance(found, Number):
                return found
            variable = found
        labels = axis_labels(len(variable.shape))
        if self._is_to_be_rounded(read := variable.read(labels)):
            variable = Variable.of(self._builder.stored(read, assigned=True), labels)
        return self._guarded(variable)

    def _whole_target(self) -> Variable | Number:
        """Return the target of a statement that makes or changes all of its elements."""
        (target, function, expression), builder = self._statement, self._builder
        is_diagonal = target.is_plain and len(target.free) < len(target.indices)
        item = self._item(expression, target.free, is_assigned=function is None and not is_diagonal)
        indices, lengths = list(target.indices), self._space.lengths(target.free)
        if isinstance(item, Number) and indices and not function:
            item = builder.values.number(item.value, common_dtype([item]))
        if is_diagonal:
            item, indices = self._on_diagonal(item), axis_labels(len(indices))
        if function:
            old = self._variables[target.name]
            item = self._added(
                function, old if isinstance(old, Number) else old.read(indices), item, target.place
            )
        if isinstance(item, Number):
            return item
        if not isinstance(item, Read) or self._is_to_be_rounded(item):
            item = builder.stored(item, assigned=True)
        if not (self._is_plain or is_diagonal):
            item = item.broadcast(lengths)
        if target.is_plain:
            return Variable.of(item, indices)
        subscripts = [Affine.flattening(x.free, lengths.__getitem__) for x in target.subscripts]
        return placed(
            builder, item, subscripts, [prod(lengths[i] for i in x.free) for x in target.subscripts]
        )

    def _guarded(self, variable: Variable) -> Variable:
        """Attach the statement's guards to its value, so that each graph that makes the value checks them."""
        guards, value = self._builder.guards, variable.value
        varies = any(x.scalar.varies for x in guards)
        if guards and (value.definition is None or (varies and not value.varies)):
            read = Variable.whole(value).read(axis_labels(len(value.array.shape)))
            copy = self._builder.values.unshared(BoundOp.of((read,), read.labels, value.array.dtype))
            copy.varies, copy.range = copy.varies or varies, value.range
            variable = variable._replace(value=copy)
        variable.value.guards += [x for x in dict.fromkeys(guards) if x not in variable.value.guards]
        return variable

    def _access(self, tensor: Tensor, variable: Variable) -> Access:
        return access_of(self._builder, self._space, tensor, variable.shape, lambda x: self._item(x, x.free))

    def _written(self, target: Tensor, variable: Variable) -> Access:
        """Return what a target reaches. Each index on an axis of size 1 still takes all of its values."""
        access = self._access(target, variable)
        return (
            access
            if access.positions
            else access._replace(sizes=access.sizes | self._space.lengths(target.free))
        )

    def _read(self, tensor: Tensor) -> Read | Number:
        found = self._variables[tensor.name]
        if isinstance(found, Number):
            return found
        return (
            found.read(tensor.indices)
            if self._is_plain
            else read_of(self._builder, found, self._access(tensor, found))
        )

    def _is_to_be_rounded(self, read: Read) -> bool:
        is_wide = read.dtype in HALF_TYPES and read.dtype != read.value.array.dtype
        return is_wide and not self._builder.stays_wide(read.dtype, assigned=True)

    def _on_diagonal(self, item: Item) -> Read:
        """Store an item on the diagonal of an array of zeros, whose axes are `axis_labels`."""
        target, builder = self._statement.target, self._builder
        if self._statement.function:  # an item that lacks an index is broadcast along the diagonal alone
            ones = builder.apply("power", [self._read(target), Number(0)], target.place)
            item = builder.apply("multiply", [item, ones], target.place)
        if not self._is_plain and isinstance(item, Read | Formula):
            item = builder.as_read(item).broadcast(self._space.lengths(target.free))
        read = builder.stored(item, assigned=True)
        layout = tuple(index if index in read.labels else None for index in target.indices)
        value = builder.values.unshared(BoundOp.of((read,), layout, read.value.array.dtype))
        value.range = read.value.range and read.value.range.times(Range(0, 1))  # with the zeros
        return Read(
            value, tuple(x and label for x, label in zip(layout, axis_labels(len(layout)))), read.dtype
        )

    def _item(
        self, expression: Expression, kept: Collection[str], is_assigned: bool = False, at_least: str = "bool"
    ) -> Item:
        """Lower an expression. Each index outside `kept` is summed within its own term.

        The sums are made in a dtype that holds `at_least`. `is_assigned` says that the result becomes the
        target with no further work.
        """
        key = expression, frozenset(kept).intersection(expression.free), at_least
        if key not in self._known:
            self._known[key] = self._new_item(expression, key[1], is_assigned, at_least)
        return self._known[key]

    def _new_item(
        self, expression: Expression, kept: Collection[str], is_assigned: bool, at_least: str
    ) -> Item:
        place = expression.place
        item_of = partial(self._item, at_least=at_least)
        match expression:
            case Literal():
                return Number(expression.value)
            case Size():
                return Number(len(self._space.ranges[expression.name]))
            case Index():
                factors = [
                    Factor(index_values(self._builder, expression.name, self._space.ranges[expression.name]))
                ]
                return self._contracted(factors, kept, place, is_assigned, at_least)
            case Tensor():
                factors = [Factor(self._read(expression))]
                return self._contracted(factors, kept, place, is_assigned, at_least)
            case Terms():
                total = item_of(expression.terms[0], kept)
                for term, subtracted in zip(expression.terms[1:], expression.subtracted[1:]):
                    function = "subtract" if subtracted else "add"
                    total = self._added(function, total, item_of(term, kept), term.place)
                return total
            case Factors():
                factors = self._factors(expression, kept, at_least)
                return self._contracted(factors, kept, place, is_assigned, at_least)
            case FunctionCall():
                guards = len(self._builder.guards)
                arguments = [self._item(x, x.free) for x in expression.arguments]
                if expression.function == "zeros_like":  # whose argument is never computed
                    del self._builder.guards[guards:]
                return called(self._builder, expression.function, arguments, place)
            case Along():
                terms = self._item(expression.inner, expression.free)
                assert not isinstance(terms, Number)
                if expression.function == "cumsum":
                    return cumulative_sum(self._builder, terms, expression.index, place)
                _require_real(terms.dtype, "softmax", place)
                return softmax(self._builder, terms, expression.index, place)
            case Reduction():
                return self._reduction(expression, is_assigned)
        assert isinstance(expression, Exchange)
        first = item_of(expression.inner, kept)
        second = renamed(item_of(expression.inner, expression.exchanged(tuple(kept))), expression.partners)
        return self._builder.apply("subtract" if expression.subtracted else "add", [first, second], place)

    def _factors(self, product: Factors, kept: Collection[str], at_least: str = "bool") -> list[Factor]:
        """Lower a product's factors. Their own sums use the product's dtype: `u[i] / 3` adds floats."""
        outside = list(kept_in_factors(product, kept))
        factors = list(map(Factor, map(self._item, product.factors, outside), product.divides))
        dtype = real(promote([product_dtype(factors), at_least]))
        for i, (expression, own) in enumerate(zip(product.factors, outside)):
            if len(own) < len(expression.free) and real(common_dtype([factors[i].item])) != dtype:
                factors[i] = Factor(self._item(expression, own, at_least=dtype))
        return factors

    def _contracted(
        self,
        factors: Sequence[Factor],
        kept: Collection[str],
        place: SourceLocation,
        is_assigned: bool,
        at_least: str = "bool",
    ) -> Item:
        return contracted(self._builder, factors, kept, place, self._options, is_assigned, at_least)

    def _reduction(self, reduction: Reduction, is_assigned: bool) -> Item:
        inner, function, place = reduction.inner, reduction.function, reduction.place
        factors = (
            self._factors(inner, inner.free)
            if isinstance(inner, Factors)
            else [Factor(self._item(inner, inner.free))]
        )
        dtype = product_dtype(factors)
        if function == "sum" and widened(dtype) == dtype:
            return self._contracted(factors, reduction.free, place, is_assigned)
        if function == "mean":
            sizes = {label: size for x in factors for label, size in labels_in(x.item).items()}
            total = self._contracted(
                factors, reduction.free, place, False, "float64" if is_integral(dtype) else "bool"
            )
            return self._builder.apply(
                "divide", [total, Number(prod(sizes.get(x, 1) for x in reduction.indices))], place
            )
        terms = self._builder.multiplied(factors, place)
        assert not isinstance(terms, Number)
        if function == "prod":
            return product_over(self._builder, terms, reduction.indices, place)
        if function in ("any", "all"):
            truths = cast(self._builder, terms, "bool", place)
            return self._builder.stored(truths, reduction.free, "max" if function == "any" else "min")
        _require_real(dtype, function, place)
        if function in ("argmax", "argmin"):
            return position_of_extreme(self._builder, terms, reduction.indices[0], function[3:], place)
        summed = "int64" if self._may_be_negative(terms) else widened(dtype)
        dtype = {"sum": summed, "logsumexp": as_float(dtype)}.get(function, dtype)
        return self._builder.stored(terms, reduction.free, function, dtype, assigned=is_assigned)

    def _may_be_negative(self, item: Item) -> bool:
        """Return whether an item is a narrow integer that can be below 0, as an unsigned difference can."""
        if isinstance(item, Number) or not is_narrow(item.dtype) or self._builder.policy.wraps:
            return False
        expr = expr_of(item, item.dtype, "sum")
        return ranges_in(expr, reads_of(item), self._builder.values.guarded)[-1].lowest < 0

    def _added(self, function: str, total: Item, term: Item, place: SourceLocation) -> Item:
        """Add or subtract a term. A sum of many large products is stored as it grows, to free them."""
        read = {x.value for x in (*reads_of(total), *reads_of(term))}
        temporaries = {x for x in read if x.definition and x.array.bytes >= _LEAST_TEMPORARY_BYTES}
        if len(temporaries) > _MOST_TEMPORARIES:
            temporaries -= {x.value for x in self._variables.values() if isinstance(x, Variable)}
        adds_one = any(x.value in temporaries for x in reads_of(term))
        if isinstance(total, Formula) and adds_one and len(temporaries) > _MOST_TEMPORARIES:
            total = self._builder.stored(total)
        return self._builder.apply(function, [total, term], place)


def _require_real(dtype: str, function: str, place: SourceLocation) -> None:
    if is_complex(dtype):
        raise place.error(f"{function} needs real numbers; take abs or real first")
