"""Lists the kernels that a plan would launch, for `cache warm` and `--emit`."""

from collections.abc import Collection, Iterator
from itertools import product

from ...planner.memory.stage import Stage
from ...planner.options import DEFAULT_KERNELS, Options
from ...planner.plan import GraphPlan
from ...planner.steps.contraction import Contraction
from ...runtime.compile.tuning import AutotuneCache
from ...runtime.compile.versions import described_gpu
from ...runtime.devices.base import Device
from ...runtime.devices.cuda.base import GpuDevice
from ...runtime.devices.resident import DeviceValue
from ...runtime.report.gpu_steps import StepKernels
from ...runtime.schedule import lower_stage
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import Launch
from ...triton_kernels.lowering import launches_for


def target_gpu(named: str | None, device: Device) -> Gpu:
    """Return the GPU that was named, or else the device's, or else an H200."""
    if named is None and isinstance(device, GpuDevice):
        return device.gpu
    return described_gpu(named)


def launches_of(plan: GraphPlan, gpu: Gpu, options: Options, live_out: Collection[str] = ()) -> list[Launch]:
    """Return a launch of each distinct kernel, including those of the smaller slices at the edges.

    `live_out` are the outputs that stay on the device.
    """
    autotuned = AutotuneCache(gpu)
    launches: list[Launch] = []

    for stage, _, makes, limit, _ in plan.stages:
        for extents in _slice_extents(stage):
            for step in lower_stage(stage, limit, options, extents=extents).steps:
                launches += StepKernels.of(step, gpu, autotuned.choose).launches.launches
        for move in _block_moves(stage) if makes in plan.kept or makes in live_out else ():
            choice = autotuned.choose(move, DEFAULT_KERNELS, 0, options.expected_runs * stage.blocks)
            launches += launches_for(move, choice, gpu).launches
    return list({x.variant(): x for x in launches}.values())


def _block_moves(stage: Stage) -> set[Contraction]:
    """Return the steps that assemble a result from its blocks on the device."""
    firsts = (block * stage.slices_per_block for block in range(stage.blocks))
    return DeviceValue(stage.network.result).moves(
        stage.box(stage.steps.result, stage.ranges(x)) for x in firsts
    )


def _slice_extents(stage: Stage) -> Iterator[list[int]]:
    """Yield the labels' extents for each shape that a slice has. 100 in chunks of 32 gives 4 and 32."""
    sizes_by_label = []
    for label, chunk in stage.slices:
        last_chunk = stage.network.extents[label] % chunk or chunk
        sizes_by_label.append(sorted({chunk, last_chunk}))
    for sizes in product(*sizes_by_label):
        extents = list(stage.extents)
        for (label, _), size in zip(stage.slices, sizes):
            extents[label] = size
        yield extents
