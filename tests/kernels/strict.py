"""The interpreter, held to what a GPU would demand."""

from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder

from triton_einsum.runtime.devices.interpret import InterpretDevice
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.launch import Pointer

from ..support import assert_aligned_as_promised


class StrictDevice(InterpretDevice):
    """New memory is full of NaN. A launch fails if a promised alignment is false or it leaves its buffers."""

    def __init__(self, gpu=HOPPER, pick=None):
        """`pick(contraction, choice)` may replace the default choice of a step."""
        super().__init__(gpu)
        self.pick, self.sizes, self.launched, self.held = pick, {}, [], []

    def allocate(self, size):
        buffer = super().allocate(size)
        buffer.owner[:] = 0xFF
        self.sizes[buffer.address] = size
        self.held.append(buffer)
        return buffer

    def prepare_choice(self, contraction, choice):
        return super().prepare_choice(contraction, self.pick(contraction, choice) if self.pick else choice)

    def launcher(self, launch):
        interpret = super().launcher(launch)

        def run(addresses):
            self.launched.append(launch)
            assert_aligned_as_promised(launch, addresses)
            starts = {addresses[x.slot] for x in launch.parameters() if isinstance(x, Pointer)}
            spans = [(start, start + self.sizes[start]) for start in starts]

            def checked(name, mask_at):
                real = getattr(interpreter_builder, name)

                def access(pointers, *rest, **options):
                    used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
                    inside = np.any([(low <= used) & (used < high) for low, high in spans], axis=0)
                    assert inside.all(), f"{launch.name} reaches outside its buffers"
                    return real(pointers, *rest, **options)

                return mock.patch.object(interpreter_builder, name, access)

            with checked("create_masked_load", 0), checked("create_masked_store", 1):
                interpret(addresses)

        return run

    def names(self):
        return {launch.name.rsplit("_", 2)[0] for launch in self.launched}
