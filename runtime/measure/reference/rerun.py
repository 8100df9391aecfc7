"""The job again through the planner, on the CPU in double precision.

It reaches every element of any job, and shows a fault of the kernels or transfers, but not of the planner.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ....planner.dtypes import double, is_complex
from ....planner.language.network import Network, Operand
from ....planner.plan import Options, make_plan
from ...arrays.blocks import Array, MappedSource, Sink, Source
from ...arrays.dtypes import numpy_dtype
from ...arrays.file_array import FileArray
from ...devices.base import wait
from ...devices.registry import open_device
from ...execute.executable import Executable
from ...execute.monitor import Monitor


def rerun(
    network: Network,
    sources: Sequence[Source],
    sink: Sink,
    options: Options,
    spill: Callable[[int, Operand], FileArray] | None = None,
    magnitudes: bool = False,
) -> None:
    """In the sink's dtype. With `magnitudes`, every number is replaced by its absolute value."""
    dtype = sink.operand.dtype

    def widened_source(index: int, source: Source) -> MappedSource:
        cast = numpy_dtype(network.dtype if index < len(network.operands) else source.operand.dtype)

        def widen(block: Array) -> Array:
            block = block.astype(cast).astype(double(network.dtype))
            return np.abs(block) if magnitudes else block

        return MappedSource(source, dtype, widen)

    def widened(operand: Operand) -> Operand:
        return operand._replace(dtype=dtype, conjugate=operand.conjugate and is_complex(dtype))

    wider = network._replace(
        operands=tuple(map(widened, network.operands)),
        addends=tuple(map(widened, network.addends)),
        dtype=dtype,
        rounded=frozenset(),
    )
    executable = Executable(make_plan(wider, options), open_device("cpu").device, "full")
    wait(executable.start([widened_source(*x) for x in enumerate(sources)], sink, Monitor(), spill))
