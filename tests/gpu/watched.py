"""The driver launcher's device, made as strict as a test can make it, and the process that serves it."""

import os
import pickle
import sys
import traceback
from unittest import mock

from triton_einsum.runtime.devices.cuda.driver import memory
from triton_einsum.runtime.devices.cuda.driver.calls import call, cu
from triton_einsum.runtime.devices.cuda.driver.device import DriverDevice

from ..support import assert_aligned_as_promised

POISON = 0xFF  # NaN in every float format


class WatchedDevice(DriverDevice):
    """Every buffer starts as NaN, a false promise of alignment fails, and launches are recorded."""

    def __init__(self):
        super().__init__(0)
        self.pick, self.launched = None, []

    def start_afresh(self, pick):
        """`pick(contraction, default)` may replace the choice of each step."""
        self.pick, self.launched = pick, []
        self.kernel_fn.cache_clear()
        self.scaled_kernel_fn.cache_clear()
        self.reserve(0)  # gives back the last test's buffers
        self.reserve(self.free_bytes())

    def allocate(self, size):
        buffer = super().allocate(size)
        if "GPUSIM_BLOCKS" not in os.environ:  # sampled jobs are larger than the host's memory
            call(cu.cuMemsetD8Async, buffer.address, POISON, size, 0)
        return buffer

    def prepare_choice(self, contraction, choice):
        return super().prepare_choice(contraction, self.pick(contraction, choice) if self.pick else choice)

    def launcher(self, launch):
        start = super().launcher(launch)

        def run(addresses):
            assert_aligned_as_promised(launch, addresses)
            self.launched.append(launch)
            start(addresses)

        return run


def serve(requests, replies):
    """The other end of `GpuProcess`."""
    device = WatchedDevice()
    while requests.peek():
        function, arguments, options, pick = pickle.load(requests)
        result = failure = None
        try:
            device.start_afresh(pick)
            result = function(device, *arguments, **options)
            device.synchronize()
        except Exception as error:
            failure = type(error), str(error), traceback.format_exc()
        pickle.dump((result, failure, device.launched), replies)
        replies.flush()


if __name__ == "__main__":
    # The pool rounds sizes up, and the simulator could not see an overrun into what that adds.
    with mock.patch.object(memory, "_GRAIN", 1):
        serve(sys.stdin.buffer, sys.stdout.buffer)
