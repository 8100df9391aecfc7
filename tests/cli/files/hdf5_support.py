"""Reads and writes by name, as the command does, in this process."""

import numpy as np

from triton_einsum.cli.files.inputs import Inputs
from triton_einsum.cli.files.outputs import Destination
from triton_einsum.runtime.arrays.blocks import MemoryArray, copy, read_block, whole
from triton_einsum.runtime.arrays.workspace import Workspace


def source_of(name):
    with Workspace() as workspace, Inputs(workspace) as inputs:
        return inputs.open(name)


def values_of(source):
    return read_block(source, whole(source.operand.shape))


def read(name):
    return values_of(source_of(name))


def write(name, array):
    source = MemoryArray(array)
    with Workspace(".") as workspace, Destination(name).receiving(source.operand, workspace, True) as sink:
        copy(source, sink)


def assert_same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)
