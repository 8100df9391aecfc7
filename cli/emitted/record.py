"""Builds `launches.json`: each step's buffers, and every launch with its grid and named arguments."""

import json
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import __version__
from ...runtime.compile.tuning import AutotuneCache
from ...runtime.report.description import equation_of
from ...runtime.report.gpu_steps import NumberedStep, StepKernels
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import Launch, Pointer, RuntimeInt, Type
from ...triton_kernels.tiny import family as tiny
from ...triton_kernels.tiny.family import TinyStep, TinyTable
from .scripts import copy_name, parameter_names

_LINE_LENGTH = 110  # characters, up to which a list or an object stays on one line; a matter of taste


class _Lowered(NamedTuple):
    """The launches and buffers of one step, when it runs by itself."""

    kernel: str  # as in the plan's table
    tile: str
    launches: Sequence[Launch]
    buffers: list[dict[str, Any]]  # by slot


def job_record(steps: Sequence[NumberedStep], gpu: Gpu, stems: Mapping[Launch, str]) -> dict[str, Any]:
    """Return the contents of `launches.json`. `stems` has the file name of each variant's PTX and SASS."""
    autotuned = AutotuneCache(gpu)
    described = []
    launches: list[dict[str, Any]] = []
    for step in steps:
        lowered = _lowered(step, autotuned)
        names = [buffer["name"] for buffer in lowered.buffers]
        described.append(
            {
                "step": step.number,
                "equation": equation_of(step.scheduled.stage, step.lowered.step),
                "kernel": lowered.kernel,
                "tile": lowered.tile,
                "script": f"step-{step.number:02}.py" if lowered.launches else None,
                "buffers": lowered.buffers,
            }
        )
        for launch in lowered.launches:
            place = {"launch": len(launches) + 1, "step": step.number}
            launches.append(place | _launch(launch, names, stems[launch.variant()]))
    return {"version": __version__, "gpu": f"sm_{gpu.capability}", "steps": described, "launches": launches}


def _lowered(step: NumberedStep, autotuned: AutotuneCache) -> _Lowered:
    tensors = list(_tensors(step))
    if step.lowered.grouped:  # as a group of one, whose first slot is its table
        table = TinyTable()
        places = [(slot, 0) for slot in range(len(tensors))]
        ((launch, slots),) = table.add([TinyStep(step.lowered.contraction, places)])
        words = {"name": "table", "words": table.words.tolist()}
        return _Lowered(tiny.NAME, tiny.TILE, (launch,), [words, *(tensors[slot] for slot in slots)])
    family, tile, (launches, sizes), _ = StepKernels.of(step.lowered, autotuned.gpu, autotuned.choose)
    names = step.buffer_names(sizes)[len(tensors) :]
    scratch = [{"name": name, "bytes": size} for name, size in zip(names, sizes)]
    return _Lowered(family, tile, launches, [*tensors, *scratch])


def _tensors(step: NumberedStep) -> Iterator[dict[str, Any]]:
    stage = step.scheduled.stage
    nodes = *step.lowered.step.reads, step.lowered.step.output
    sources = *step.sources, f"step {step.number}"
    offsets = step.lowered.offsets or [0] * len(nodes)
    for name, node, source, offset in zip(step.tensor_names, nodes, sources, offsets, strict=True):
        if node in stage.steps.counters:  # it has no memory, and its address is its first value
            yield {"name": name, "from": source, "address": 0}
            continue
        yield ({"offset": offset} if offset else {}) | {
            "name": name,
            "from": source,
            "labels": stage.network.spell(
                stage.steps.nodes[node].axes, stage.steps.inputs[node] if node in stage.windows else None
            ),
            "dtype": stage.steps.nodes[node].dtype,
            "conjugate": stage.steps.nodes[node].conjugate,
            "shape": stage.stored_shape(node, stage.extents),
            "strides": list(stage.dense(node, stage.extents).strides),
        }


def _launch(launch: Launch, buffers: Sequence[str], stem: str) -> dict[str, Any]:
    module, _, function = launch.kernel.rpartition(".")
    arguments = to_json(launch.arguments, buffers)
    return {
        "name": launch.name,
        "source": f"{copy_name(module)}.py",
        "function": function,
        "ptx": f"{stem}.ptx",
        "sass": f"{stem}.sass",
        "grid": list(launch.grid),
        "warps": launch.warps,
        "stages": launch.stages,
        "shared_bytes": launch.shared_bytes,
        "registers": launch.registers,
        "strict": launch.strict,
        "arguments": dict(zip(parameter_names(launch.kernel), arguments, strict=True)),
    }


def as_text(job: dict[str, Any]) -> str:
    return _indented(job, "") + "\n"


def _indented(value: Any, indent: str) -> str:
    """Format JSON for people to read. Only a list or an object that is too long for a line is expanded."""
    flat = json.dumps(value)
    if len(indent) + len(flat) <= _LINE_LENGTH or not isinstance(value, dict | list) or not value:
        return flat
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_indented(item, inner)}" for key, item in value.items()]
    elif all(isinstance(item, int) for item in value):
        return flat
    else:
        items = [_indented(item, inner) for item in value]
    lines = ",\n".join(inner + item for item in items)
    return f"{flat[0]}\n{lines}\n{indent}{flat[-1]}"


def to_json(argument: Any, buffers: Sequence[str]) -> Any:
    """Return a launch argument as JSON. `buffers` has each slot's name.

    A named tuple becomes an object, a plain tuple becomes a list, and a constant stays as it is:

    >>> from triton_einsum.triton_kernels.launch import Mode
    >>> to_json(Mode(RuntimeInt(200, "i32", 4), 6), buffers=[])["stride"]
    {'value': 200, 'type': 'i32', 'multiple': 4}
    >>> to_json((Pointer(1, 0, "*fp32", 16), Type("int32")), buffers=["operand 0", "output"])
    [{'buffer': 'output', 'offset': 0, 'type': '*fp32', 'multiple': 16}, {'dtype': 'int32'}]
    """
    match argument:
        case Pointer(slot, offset, kind, multiple):
            return {"buffer": buffers[slot], "offset": offset, "type": kind, "multiple": multiple}
        case RuntimeInt(value, kind, multiple):
            return {"value": value, "type": kind, "multiple": multiple}
        case Type(name):
            return {"dtype": name}
        case tuple():
            items = [to_json(item, buffers) for item in argument]
            fields = getattr(argument, "_fields", None)
            return dict(zip(fields, items)) if fields else items
    return argument


def from_json(argument: Any, buffers: Sequence[str]) -> Any:
    """Return the launch argument that `to_json` wrote.

    A kernel reads a named tuple only by its fields, so any type with those fields will do.
    """
    match argument:
        case {"buffer": name, "offset": offset, "type": kind, "multiple": multiple}:
            return Pointer(buffers.index(name), offset, kind, multiple)
        case {"value": value, "type": kind, "multiple": multiple}:
            return RuntimeInt(value, kind, multiple)
        case {"dtype": name, **others} if not others:
            return Type(name)
        case dict():
            fields = namedtuple("fields", argument)  # type: ignore[misc]
            return fields(*(from_json(item, buffers) for item in argument.values()))
        case list():
            return tuple(from_json(item, buffers) for item in argument)
    return argument
