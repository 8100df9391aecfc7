"""The autotune cache's file names and contents are a stored format. These files are an earlier release's."""

import json
from collections import namedtuple

import pytest

from triton_einsum.planner.ir.expr import SEMIRINGS, product_expr
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.planner.steps.contraction import Contraction, Strided
from triton_einsum.runtime.compile import tuning
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.gpu import DESCRIBED
from triton_einsum.triton_kernels.lowering import choose

H100 = DESCRIBED["h100"]
VECTOR, SCALAR = Strided("float32", (1,)), Strided("float32", (0,))
DOT = Contraction((1 << 24,), (VECTOR, VECTOR), SCALAR, "float32")
MAX_PLUS = DOT._replace(addend=SCALAR, expr=product_expr(SEMIRINGS["max-plus"], ("float32",) * 2, "float32"))
A, B, C = (Strided("float16", x) for x in ((1, 0, 1024), (1024, 1, 0), (0, 1, 1024)))
STORED = [
    (
        DOT,
        "2b736ff2b153ccffe86b20fdfacb4e47.json",
        '{"version": 1, "gpu": "H100", "choice": {"kernel": "multiply_sum", "tile": [2, 1, 2048, 4, 1], '
        '"method": "", "swap": false, "pack": [false, false], "relay": false, "rounds": 1, "shares": 1024}}',
        Choice("multiply_sum", Tile(2, 1, 2048, 4), splits=1024),
    ),
    (
        MAX_PLUS,
        "ab0a423eda4300cd4529f3252c28b73f.json",
        '{"version": 1, "gpu": "H100", "choice": {"kernel": "elementwise", "tile": [2, 1, 2048, 4, 1], '
        '"method": "", "swap": false, "pack": [false, false], "relay": false, "rounds": 1, "shares": 1024}}',
        Choice("elementwise", Tile(2, 1, 2048, 4), splits=1024),
    ),
    (
        Contraction((1024,) * 3, (A, B), C, "float16"),
        "182a2f3faef7d684b805328f9b4176d2.json",
        '{"version": 1, "gpu": "H100", "choice": {"kernel": "tma", "tile": [128, 128, 64, 4, 3], '
        '"method": "", "swap": false, "pack": [false, false], "relay": false, "rounds": 1, "shares": 1}}',
        Choice("tma", Tile(128, 128, 64, 4, 3)),
    ),
]
each_file = pytest.mark.parametrize(("step", "name", "text", "winner"), STORED, ids=lambda x: "")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tuned_folder", lambda: tmp_path)
    return tmp_path


@each_file
def test_a_stored_file_loads(folder, step, name, text, winner):
    (folder / name).write_text(text)
    assert winner != choose(step, H100, DEFAULT_KERNELS, step.scratch_limit)
    assert tuning.AutotuneCache(H100).choose(step, DEFAULT_KERNELS, step.scratch_limit, runs=1) == winner


@each_file
def test_new_fields_change_neither_the_name_nor_the_contents(folder, step, name, text, winner):
    def extended(value):
        return namedtuple("Extended", ["new", *value._fields, "newer"])(1, *value, 2)

    step = extended(step._replace(operands=tuple(map(extended, step.operands))))
    tuning.AutotuneCache(extended(H100)).put(step, DEFAULT_KERNELS, extended(winner))
    assert json.loads((folder / name).read_text()) == json.loads(text)
