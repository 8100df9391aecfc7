"""Random programs, and the comparison of their outputs with the NumPy evaluation that `--check` uses."""

import re

import numpy as np

from triton_einsum.planner.options import Options
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.formulas import Number
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.arrays.workspace import Workspace
from triton_einsum.runtime.execute.engine import OneDevice
from triton_einsum.runtime.execute.monitor import Monitor
from triton_einsum.runtime.execute.program import PreparedProgram
from triton_einsum.runtime.measure.reference.noise import Noise
from triton_einsum.runtime.measure.reference.program import evaluate

from .support import sample

EXCHANGEABLE = [("i", "j"), ("a", "b")]


class RandomProgram:
    """Its statements are unambiguous and well conditioned. With `repeat`, its variables stay bounded."""

    def __init__(self, rng, dtype="float64", sizes=(2, 3, 4, 5), statements=3):
        self.rng, self.dtype, self.is_complex = rng, dtype, dtype.startswith("complex")
        self.size = {x: size for pair in [*EXCHANGEABLE, "k"] for size in [rng.choice(sizes)] for x in pair}
        self.inputs, self.shapes, self.assigned = {}, {}, []
        self.text = "\n".join(self.statement(number) for number in range(statements))
        self.outputs = sorted(set(self.assigned))

    def some(self, indices, most=3):
        return self.rng.sample(list(indices), self.rng.randint(0, min(most, len(indices))))

    def tensor(self, indices):
        indices = self.rng.sample(indices, len(indices))
        if indices and self.rng.random() < 0.1:
            indices.append(indices[0])
        shape = tuple(self.size[x] for x in indices)
        fitting = [name for name, own in self.shapes.items() if own == shape]
        if fitting and self.rng.random() < 0.7:
            name = self.rng.choice(fitting)
        else:
            name = f"x{len(self.inputs)}"
            array = np.asarray(sample(shape, self.dtype, len(self.inputs)), order=self.rng.choice("CF"))
            self.inputs[name], self.shapes[name] = array, shape
        return f"{name}[{','.join(indices)}]" if indices else name

    def expression(self, indices, depth, may_sum):
        """It has all of `indices`. If it `may_sum`, it has others too, which its own terms sum."""
        rng, others = self.rng, [x for x in self.size if x not in indices]
        kind = rng.choice(["terms", "factors", "factors", "call", "reduce", "exchange", "divide"])
        if depth == 0:
            return self.tensor(indices + (self.some(others, 1) if may_sum and rng.random() < 0.3 else []))

        def inner(own, sums=may_sum):
            return self.expression(own, rng.randint(0, depth - 1), sums)

        if kind == "terms":
            return (
                f"({inner(indices)} {rng.choice('+-')} {inner(self.some(indices))} - {rng.choice([1, 0.5])})"
            )
        if kind == "factors":
            shared = self.some(others, 2) if may_sum else []
            left = self.some(indices)
            sides = [left + shared, [x for x in indices if x not in left] + shared]
            sides += [self.some(indices + shared) for _ in range(rng.randint(0, 2))]
            return f"({rng.choice(['', '-', '0.5 * '])}{' * '.join(inner(x, False) for x in sides)})"
        if kind == "divide":
            return f"({inner(indices, False)} / (2 + abs({inner(self.some(indices), False)})))"
        if kind == "reduce" and others:
            reduced = self.some(others, 2) or others[:1]
            function = "sum" if self.is_complex else rng.choice(["sum", "max", "min", "logsumexp"])
            return f"{function}({inner(indices + reduced, False)}, {', '.join(reduced)})"
        pairs = [pair for pair in EXCHANGEABLE if set(pair) <= set(indices)]
        if kind == "exchange" and pairs:
            groups = ", ".join(f"({a}, {b})" for a, b in pairs)
            return f"{rng.choice(['sym', 'antisym'])}({inner(indices)}, {groups})"
        forms = ["conj({})", "real({})", "abs({})", "sqrt(1 + abs({}))", "log(2 + abs({}))", "({}) ** 2"]
        forms += ["imag({})", "exp(1j * real({}))"] if self.is_complex else ["tanh({})", "maximum({}, 0.1)"]
        return rng.choice(forms).format(inner(indices, False))

    def statement(self, number):
        """Some change an input, which a later pass then reads."""
        indices = self.some(self.size, 4)
        value = self.expression(indices, 3, may_sum=True)
        shape = tuple(self.size[x] for x in indices)
        fitting = [name for name, own in self.shapes.items() if own == shape]
        is_old = fitting and self.rng.random() < 0.6
        name, sign = (
            (self.rng.choice(fitting), self.rng.choice(["", "+", "-"])) if is_old else (f"y{number}", "")
        )
        self.shapes[name] = shape
        self.assigned.append(name)
        target = f"{name}[{','.join(indices)}]" if indices else name
        return f"{target} {sign}= {value}" + (
            f"; {target} = {target} / (1 + abs({target}))" if is_old else ""
        )


def assert_program(results, text, inputs, repeat=1, tolerance=1e-11, sizes=None):
    """Within `tolerance` of each output's largest element, or of 1."""
    wanted = evaluate(parse(text), inputs, repeat, Noise(), sizes)
    assert results
    for name, got in results.items():
        got, bound = np.asarray(got), tolerance * max(1, np.abs(wanted[name]).max(initial=0))
        assert got.shape == np.shape(wanted[name]), text
        assert np.iscomplexobj(got) == np.iscomplexobj(wanted[name]), text
        np.testing.assert_allclose(got, wanted[name], rtol=0, atol=bound, err_msg=text)


def run_program(device, text, inputs, outputs=(), repeat=1, sizes=None, **options):
    """Through the planner and the runtime, with the arrays loaded as files are."""
    source = program_of(parse(text), outputs, repeat, sizes=sizes)
    sources = {name: MemoryArray(np.asarray(inputs[name])) for name in source.inputs if name in inputs}
    given = {name: Number(x) for name, x in source.constants.items()} | {
        x: y.operand for x, y in sources.items()
    }
    compiled = CompiledProgram(source, given, Options(**options))
    prepared = PreparedProgram(compiled, Options(**options), OneDevice(device))
    with Workspace() as workspace:
        done, values = prepared.advance(sources, workspace, Monitor())
        phase = compiled.final_phase(done)
        made = phase.results(phase.graph.arrays())
        results = {name: np.zeros(x.shape, numpy_dtype(x.dtype)) for name, x in made.items()}
        places = {phase.makes[name]: MemoryArray(x) for name, x in results.items()}
        prepared.run(phase, values, places, Monitor(), workspace)
    return results


def spelled(name, subscripts):
    return f"{name}[{','.join(subscripts)},]" if subscripts else name


class RandomIndexedProgram:
    """It has every kind of subscript and of left side, and the functions that work along an index.

    A few have a subscript that is out of range, and must be refused.
    """

    def __init__(self, rng, dtype="float64", sizes=(1, 2, 3, 4, 7), statements=3):
        self.rng, self.dtype, self.is_complex = rng, dtype, dtype.startswith("complex")
        self.size = {x: rng.choice(sizes) for x in "ijkl"}
        self.inputs, self.shapes, self.outputs = {}, {}, []
        self.text = "\n".join(self.statement(number) for number in range(statements))
        self.sizes = {x: n for x, n in self.size.items() if re.search(rf"\b{x}\b", self.text)}
        self.outputs = sorted(set(self.outputs))

    def some(self, indices, least=0, most=2):
        return self.rng.sample(
            list(indices), self.rng.randint(min(least, len(indices)), min(most, len(indices)))
        )

    def given(self, shape, below=None):
        name, rng = f"x{len(self.inputs)}", np.random.default_rng(len(self.inputs))
        if below:
            array = rng.integers(0, below, shape).astype(self.rng.choice(["int32", "int64", "uint16"]))
        else:
            array, self.shapes[name] = sample(shape, self.dtype, len(self.inputs)), tuple(shape)
        self.inputs[name] = np.asarray(array, order=self.rng.choice("CF"))
        return name

    def positions(self, indices, below):
        name = self.given([self.size[x] for x in indices], below)
        return f"{name}[{','.join(indices)}]"

    def new_axis(self, left, indices, is_target):
        """Take one or two indices from `left`, and return a subscript of them with the size of its axis."""
        rng, x = self.rng, left.pop()
        n, y, spare = self.size[x], rng.choice(indices), rng.choice([0, 0, 1, 3])
        kind = rng.choice(["lone", "lone", "shift", "reverse", "window", "group", "gather", "periodic"])
        if kind == "shift":
            step, start = rng.choice([1, 1, 2]), rng.choice([0, 1, 2, -1] if is_target else [0, 1, 2])
            return f"{step}*{x}{start:+}", max(2, step * (n - 1) + start + 1 + spare)
        if kind == "reverse":
            return f"{n - 1 + spare}-{x}", n + spare
        if kind == "window" and y != x:
            step, sign = rng.choice([1, 2, 3]), rng.choice("++-")
            start = self.size[y] - 1 if sign == "-" else 0
            return f"{step}*{x}{sign}{y}+{start}", step * (n - 1) + self.size[y] + spare
        if kind == "group" and left and not is_target:
            y = left.pop()
            return f"({x},{y})", n * self.size[y]
        if kind == "gather":
            length = rng.choice([1, 2, 5, 40])
            return self.positions([x, y] if y != x and rng.random() < 0.4 else [x], length), length
        if kind == "periodic":
            return f"({x} + 1) % size({x})", n
        return x, n

    def subscripts(self, indices, is_target=False):
        left, axes = self.rng.sample(indices, len(indices)), []
        while left:
            axes.append(self.new_axis(left, indices, is_target))
        if self.rng.random() < 0.2:
            axes.insert(self.rng.randint(0, len(axes)), (self.rng.choice(["0", "2", "-1"]), 3))
        return [x for x, _ in axes], [n for _, n in axes]

    def old_axis(self, size, indices):
        rng, x = self.rng, self.rng.choice(indices or [None])
        if x is None or rng.random() < 0.15:
            return str(rng.randrange(-size, size))
        if self.size[x] == size and rng.random() < 0.8:
            return x
        if self.size[x] <= size and rng.random() < 0.7:
            return f"{x}+{rng.randint(0, size - self.size[x])}"
        return self.positions([x], size)

    def tensor(self, indices):
        subscripts, shape = self.subscripts(indices)
        text = spelled(self.given(shape), subscripts)
        if self.outputs and self.rng.random() < 0.5:
            name = self.rng.choice(self.outputs)
            old = [self.old_axis(size, indices) for size in self.shapes[name]]
            return f"({text} + {spelled(name, old)})"
        return text

    def expression(self, indices, depth, may_sum=False):
        rng, others = self.rng, [x for x in self.size if x not in indices]
        if depth == 0:
            return self.tensor(indices)

        def inner(own):
            return self.expression(own, rng.randint(0, depth - 1))

        kind = rng.choice(["terms", "factors", "factors", "call", "where", "reduce", "along", "index"])
        if kind == "factors":
            shared, left = self.some(others) if may_sum else [], self.some(indices)
            return f"({inner(left + shared)} * {inner([x for x in indices if x not in left] + shared)})"
        if kind == "where":
            tested = (
                f"index({rng.choice(indices)}) % 2 == 0"
                if indices and rng.random() < 0.5
                else f"real({inner(self.some(indices))}) > 0.1"
            )
            return f"where({tested}, {inner(indices)}, {rng.choice(['0', inner(self.some(indices))])})"
        if kind == "reduce" and others:
            function = rng.choice(["sum", "mean", "prod", *([] if self.is_complex else ["max", "argmin"])])
            reduced = self.some(others, 1, 1 if function in ("argmin", "prod") else 2)
            text = f"{function}({inner(indices + reduced)}, {', '.join(reduced)})"
            return f"{self.dtype}({text})" if function == "argmin" else text
        if kind == "along" and indices:
            function = "cumsum" if self.is_complex else rng.choice(["cumsum", "softmax"])
            return f"{function}({inner(indices)}, {rng.choice(indices)})"
        if kind == "index" and indices:
            value, counted, sized = inner(indices), rng.choice(indices), rng.choice(indices)
            return f"({value} + {self.dtype}(index({counted})) / size({sized}))"
        if kind == "call":
            names = ["conj", "abs"] if self.is_complex else ["sin", "cos", "erf", "sigmoid", "tanh"]
            return f"{rng.choice(names)}({inner(indices)})"
        return f"({inner(indices)} {rng.choice('+-')} {inner(self.some(indices))})"

    def statement(self, number):
        rng, indices = self.rng, self.some(self.size, 0, 3)
        value = self.expression(indices, 2, may_sum=True)
        if indices and rng.random() < 0.5:
            subscripts, shape = self.subscripts(indices, is_target=True)
            is_unique = (
                not any(re.search(r"\[|%|[a-z][-+][a-z]", x) for x in subscripts) and subscripts != indices
            )
            is_partial = any(x not in indices for x in subscripts)
            name, sign = (
                self.given(shape),
                rng.choice(["+", "-", *([""] if is_unique and is_partial else [])]),
            )
        else:
            subscripts, shape, name, sign = list(indices), [self.size[x] for x in indices], f"y{number}", ""
            if len(indices) > 1 and rng.random() < 0.3:
                subscripts[:2], shape[:2] = [f"({indices[0]},{indices[1]})"], [shape[0] * shape[1]]
            self.shapes[name] = tuple(shape)
        self.outputs.append(name)
        return f"{spelled(name, subscripts)} {sign}= {value}"
