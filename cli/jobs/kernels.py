"""A plan's kernels without running it: for the cache, and for reading."""

from itertools import product

from ...planner.plan import Plan
from ...runtime.compile.compiler import triton_release
from ...runtime.compile.tuning import Winners
from ...runtime.devices.base import Device
from ...runtime.devices.cuda.base import GpuDevice
from ...runtime.execute.instructions import contractions
from ...triton_kernels.gpu import DESCRIBED, Gpu
from ...triton_kernels.launch import Launch
from ...triton_kernels.lowering import schedule


def target_gpu(named: str | None, device: Device) -> Gpu:
    """The GPU that was named, or else the device's, or else an H100."""
    if named is None and isinstance(device, GpuDevice):
        return device.gpu
    return DESCRIBED[named or "sm_90"]._replace(triton=triton_release())


def launches_of(plan: Plan, gpu: Gpu, precision: str) -> list[Launch]:
    """One for each distinct kernel, those of the smaller slices at the edges included."""
    winners, found = Winners(gpu), {}
    for _, _, stage in plan.stages:
        sizes = [{chunk, stage.network.extents[label] % chunk or chunk} for label, chunk in stage.slices]
        for chunks in product(*map(sorted, sizes)):
            extents = dict(enumerate(stage.extents)) | {x.label: n for x, n in zip(stage.slices, chunks)}
            for step, scratch in contractions(stage, plan.memory_limit, list(extents.values())):
                if 0 not in step.extents:
                    for launch in schedule(step, winners.choose(step, precision, scratch), gpu).launches:
                        found[launch.variant()] = launch
    return list(found.values())
