"""The table of kernel families: what each excludes and why, and whether the planner expects the right one."""

from math import inf
from typing import NamedTuple

import pytest

from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.options import KernelOptions, Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of
from triton_einsum.planner.steps.contraction import Contraction, Strided, dense_strides
from triton_einsum.planner.target import kernel_for_shape, priced_as, suits_blocked
from triton_einsum.triton_kernels.choice import Excluded, LoweringContext, timed_in
from triton_einsum.triton_kernels.families import FAMILIES, family_of
from triton_einsum.triton_kernels.gpu import DESCRIBED
from triton_einsum.triton_kernels.lowering import candidates, choose, launches_for, reasons_for
from triton_einsum.triton_kernels.product import number_type

from .map_reduce_steps import expr_of


class Case(NamedTuple):
    """A step on C-ordered tensors, and what its kernel is chosen for."""

    equation: str = "ik,kj->ij"
    sizes: tuple = (("i", 512), ("j", 512), ("k", 512))
    dtype: str = "float32"
    first_dtype: str = ""  # of the first operand, if it differs
    expr: str = ""
    adds: bool = False
    gpu: str = "sm_90"
    triton: tuple = (3, 6)
    precision: str = "full"
    scratch: int = 1 << 30

    def but(self, **changes):
        sizes = {x: changes.pop(x) for x in list(changes) if len(x) == 1}
        return self._replace(sizes=tuple((dict(self.sizes) | sizes).items()), **changes)

    def arguments(self):
        """Return the arguments of `choose`."""
        sizes = {x: n for x, n in self.sizes if x in self.equation}

        def dense(term, dtype):
            strides = dense_strides(sizes, term[::-1])
            return Strided(dtype, tuple(strides.get(x, 0) for x in sizes))

        first, *others = self.equation.replace("->", ",").split(",")
        *operands, output = (
            dense(first, self.first_dtype or self.dtype),
            *(dense(x, self.dtype) for x in others),
        )
        compute = {"complex64": "float32", "complex128": "float64"}.get(self.dtype, self.dtype)
        step = Contraction(
            tuple(sizes.values()),
            tuple(operands),
            output,
            compute,
            addend=output if self.adds else None,
            expr=expr_of(self.expr, self.dtype) if self.expr else None,
        )
        return (
            step.merged(),
            DESCRIBED[self.gpu]._replace(triton=self.triton),
            KernelOptions(self.precision),
            self.scratch,
        )


def offered(case):
    """Return the name of each family, kernel and method that has a choice for a case."""
    reasons = reasons_for(*case.arguments(), runs=inf)
    choices = [x.choice for x in reasons.specialized]
    names = {name for x in choices for name in (family_of(x).name, x.kernel, x.method)}
    generic = {f"generic {family_of(x.choice).name}" for x in reasons.generic}
    return names | generic | ({"generic kernels"} if generic else set())


SQUARE = Case()
GATE = SQUARE.but(i=4096, j=4, k=4)
BATCH_FASTEST = Case("ikb,kjb->ijb").but(i=32, j=32, k=32, b=1024)
BLEND = Case("ik,rjk,xri->xij", dtype="float64").but(i=4096, j=20, k=20, r=3, x=3)
MIN_PLUS = SQUARE.but(expr="min(a + b)")
LETTERS = "abcdefghijklmnopqrstuvwxyzABC"
REVERSAL = Case(f"{LETTERS}->{LETTERS[::-1]}", tuple((x, 2) for x in LETTERS))
# What is excluded, words of the reason, a case that gives it, and a change that removes just that cause.
EXCLUSIONS = [
    ("matmul", "Triton 3.8", SQUARE.but(dtype="float64", gpu="sm_120", j=24), {"triton": (3, 8)}),
    ("matmul", "Triton 3.8", SQUARE.but(dtype="complex128", gpu="sm_100", j=24), {"gpu": "sm_90"}),
    ("matmul", "K of at least 2", SQUARE.but(j=1), {"j": 16}),
    ("matmul", "M or N of at least 8", SQUARE.but(i=7, j=7), {"i": 8}),
    ("matmul", "512 multiply-adds", SQUARE.but(i=8, j=8, k=7), {"k": 8}),
    ("matmul", "cannot add", SQUARE.but(adds=True), {"adds": False}),
    ("matmul", "along M, N and K", Case("ik,kj,ijk->ij"), {"equation": "ik,kj,ik->ij"}),
    ("matmul", "into a complex product", Case("ik,kj,k->ij", dtype="complex64"), {"dtype": "float32"}),
    (
        "matmul",
        "the scratch",
        SQUARE.but(dtype="float64", first_dtype="int8", scratch=0),
        {"scratch": 1 << 30},
    ),
    ("tf32", "--precision fast", SQUARE, {"precision": "fast"}),
    ("split3", "TF32 is fast", SQUARE.but(gpu="sm_89"), {"gpu": "sm_80"}),
    ("split3", "K above 32", SQUARE.but(i=64, j=64, k=32), {"k": 33}),
    ("split3", "over 67,584 outputs", SQUARE.but(i=132, k=32), {"i": 133}),
    ("planes", "float16 is fast", SQUARE.but(gpu="sm_120"), {"gpu": "sm_100"}),
    ("planes", "at least 128", SQUARE.but(k=127), {"k": 128}),
    ("planes", "at most 4,194,304", SQUARE.but(k=(1 << 22) + 1, scratch=1 << 40), {"k": 1 << 22}),
    ("planes", "stored in float32", SQUARE.but(first_dtype="int8"), {"first_dtype": ""}),
    ("planes", "no fused factor", Case("ik,kj,k->ij"), {"equation": "ik,kj->ij"}),
    ("planes", "2.02 MiB of scratch", SQUARE.but(scratch=2 << 20), {"scratch": int(2.03 * 2**20)}),
    ("int8", "times as fast", SQUARE.but(dtype="float64"), {"gpu": "sm_86"}),
    ("int8", "more scratch", SQUARE.but(dtype="float64", gpu="sm_86", scratch=1000), {"scratch": 1 << 30}),
    ("lanes", "over 256", BATCH_FASTEST.but(k=257), {"k": 256}),
    ("warps", "older than 3.8", BATCH_FASTEST.but(dtype="complex64", triton=(3, 8)), {"triton": (3, 7)}),
    ("warps", "TF32 is fast", BATCH_FASTEST.but(dtype="complex64", gpu="sm_86"), {"gpu": "sm_80"}),
    ("blend", "cannot add", BLEND.but(adds=True), {"adds": False}),
    ("blend", "no batch", BLEND.but(equation="bik,brjk,xri->bxij", b=2), {"b": 1}),
    ("blend", "512 multiply-adds", BLEND.but(i=2, j=3, k=2), {"k": 32}),
    ("apply", "cannot add", GATE.but(adds=True), {"adds": False}),
    ("apply", "fuse a factor", GATE.but(equation="ik,kj,i->ij"), {"equation": "ik,kj->ij"}),
    ("apply", "256 rows", GATE.but(equation="bik,bkj->bij", b=64, i=255, j=8), {"i": 256}),
    ("blocked", "K of at least 8", MIN_PLUS.but(k=7), {"k": 8}),
    ("blocked", "M x N of at least 256", SQUARE.but(dtype="int32", i=15, j=16), {"i": 16}),
    ("blocked", "K of at least 64", BATCH_FASTEST.but(dtype="int32", k=63), {"k": 64}),
    ("blocked", "instructions", SQUARE.but(expr="sum((a ** b) ** a ** b ** a)"), {"expr": "sum(a ** b)"}),
    ("generic matmul", "more scratch", Case("ki,kj->ij", scratch=0), {"scratch": 1 << 30}),
    ("generic kernels", "at most 28 modes", REVERSAL, {"a": 1}),
]


@pytest.mark.parametrize(
    ("name", "words", "case", "remedy"), EXCLUSIONS, ids=lambda x: x if type(x) is str else ""
)
def test_a_reason_is_the_true_cause(name, words, case, remedy):
    assert words in reasons_for(*case.arguments(), runs=inf).excluded[name]
    assert name not in offered(case)
    assert name in offered(case.but(**remedy))


def test_only_tuning_offers_tma():
    arguments = SQUARE.but(dtype="float16").arguments()
    assert "--tune" in reasons_for(*arguments, runs=inf).excluded["tma"]
    assert "tma" in {x.kernel for x in candidates(*arguments)}


CASES = [
    *(case.but(**change) for _, _, case, remedy in EXCLUSIONS for change in ({}, remedy)),
    Case("ij->ji"),
    Case("bik,bkj->bij").but(b=16, scratch=20 << 20),  # `planes` has the scratch only in chunks
]


def test_nothing_is_both_offered_and_excluded():
    for case in CASES:
        assert offered(case).isdisjoint(reasons_for(*case.arguments(), runs=inf).excluded), case


def steps_of(text, **inputs):
    (phase,) = CompiledProgram(program_of(parse(text), []), inputs, Options()).phases
    return [step for x in make_plan(phase.graph, Options()).stages for step in x.stage.contractions()]


def indexing_steps():
    """Return the steps of two scatters that share a sort, and of a cumulative sum."""
    a, ids, x = Operand((9,), "float32"), Operand((5000,), "int32"), Operand((5000,), "float32")
    return steps_of("a[ids[t]] += x[t]; a[ids[t]] += cumsum(x[t], t)", a=a, ids=ids, x=x)


def fused_steps():
    """Return a row operation, and a chain of products."""
    x, mask = Operand((4096, 64), "float32"), Operand((4096, 4096), "float32")
    return [
        *steps_of("y[i,k] = softmax(x[i,k], k)", x=x),
        *steps_of("y[i,e] = x[i,d] * x[k,d] * m[i,k] * x[k,e]", x=x, m=mask),
    ]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_no_choice_unfolds_a_convolutions_image(dtype):
    x, w = Operand((32, 128, 58, 58), dtype), Operand((128, 128, 3, 3), dtype)
    (step,) = steps_of("y[n,o,i,j] = x[n,c,i+a,j+b] * w[o,c,a,b]", x=x, w=w)
    _, gpu, options, _ = SQUARE.arguments()
    choices = candidates(step, gpu, options, 1 << 40)
    assert choices[0].channels_last or dtype == "float64"
    for choice in (x for x in choices if x.splits == 1):  # the others also store partial sums
        assert sum(launches_for(step, choice, gpu)[1]) < 2 * x.bytes, choice
    assert "unfold" in reasons_for(step, gpu, options, 1 << 40, runs=inf).excluded["generic matmul"]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda x: x.module)
def test_a_family_gives_a_choice_that_it_can_lower_or_a_reason(family):
    lowered = 0
    _, *context = SQUARE.arguments()
    for case in (*CASES, *indexing_steps(), *fused_steps()):
        step, gpu, options, scratch = case.arguments() if isinstance(case, Case) else (case, *context)
        if family.takes(step):
            verdicts = family.choices(LoweringContext(step, gpu, options, scratch, tuning=False))
            assert timed_in(verdicts) or (isinstance(verdicts[0], Excluded) and verdicts[0].reason), case
            for _, choice in timed_in(verdicts)[:1]:
                launches, buffers = launches_for(step, choice, gpu)
                assert family_of(choice) is family and launches and sum(buffers) <= scratch, case
                lowered += 1
    assert lowered


@pytest.mark.parametrize("triton", [(3, 6), (3, 8)])
@pytest.mark.parametrize("name", [x for x in DESCRIBED if x.startswith("sm_")])
def test_the_planner_expects_the_family_that_is_chosen(name, triton):
    shapes = [(1024, 1024, 1024), (4096, 1, 4096), (4096, 4096, 1), (65536, 4, 4), (7, 7, 4096), (8, 8, 8)]
    for dtype in ("float16", "float32", "float64", "complex64", "complex128", "int32"):
        for m, n, k in shapes:
            step, gpu, *others = SQUARE.but(i=m, j=n, k=k, dtype=dtype, gpu=name, triton=triton).arguments()
            expected = kernel_for_shape(m, n, k, priced_as(step, number_type(step)))
            if gpu.target.contraction_seconds(step) < gpu.target.native_seconds(step):
                expected = "int8"
            elif expected == "matmul" and step.compute == "float64" and not gpu.float64_dot:
                expected = "blocked" if suits_blocked(m, n, k) else "multiply_sum"
            assert family_of(choose(step, gpu, *others)).name == expected, (dtype, m, n, k)
