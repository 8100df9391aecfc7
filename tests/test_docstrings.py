"""The worked examples in the docstrings."""

import doctest
from importlib import import_module

import pytest

from .support import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for folder in ("planner", "triton_kernels", "runtime", "cli")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_examples_print_what_they_show(name):
    failed, attempted = doctest.testmod(import_module(f"triton_einsum.{name}"))
    assert attempted and not failed
