"""The shared cases and random einsums through the real kernels."""

import random
from functools import partial

import pytest

from triton_einsum.planner.dtypes import DTYPES

from ..support import CASES, assert_case, assert_einsum, name_of, random_einsum, run_on, samples
from .strict import StrictDevice


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_case(case):
    assert_case(case, partial(run_on, StrictDevice()))


@pytest.mark.parametrize("seed", range(60))
def test_random_einsum_of_mixed_dtypes(seed):
    rng = random.Random(seed)
    equation, shapes = random_einsum(rng, sizes=(1, 2, 3, 4, 8, 11))
    arrays = samples(shapes, rng.choices(rng.sample(list(DTYPES), 2), k=len(shapes)))
    arrays = [x.copy(order=rng.choice("CF")) for x in arrays]
    conjugate = [i for i, x in enumerate(arrays) if x.dtype.kind == "c" and rng.random() < 0.5]
    got = run_on(StrictDevice(), equation, arrays, conjugate)
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])
