"""The autotune cache: the choices that `einsum profile --tune` found fastest, for each GPU.

Each is a small JSON file, so that many processes can tune at once. A saved choice counts only if it
is among the step's candidates, so a stale or damaged file can never pick a bad launch.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ...planner.fork_safety import cached_property
from ...planner.options import KernelOptions
from ...planner.steps.contraction import Contraction, Strided
from ...triton_kernels.choice import Choice
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.lowering import candidates, default_choice
from ..folders import cache_folder, write_text

VERSION = 1


def tuned_folder() -> Path:
    return cache_folder() / "tuned"


def _as_json(choice: Choice) -> dict[str, object]:
    """Return a choice as the files store it. No candidate is generic, so that field is left out."""
    return {
        "kernel": choice.kernel,
        "tile": [choice.tile.m, choice.tile.n, choice.tile.k, choice.tile.warps, choice.tile.stages],
        "method": choice.method,
        "swap": choice.swap,
        "pack": list(choice.pack),
        "relay": choice.transposes_output,
        "rounds": choice.chunks,
        "shares": choice.splits,
        **({"channels_last": True} if choice.channels_last else {}),
    }


def _key(gpu: Gpu, step: Contraction, options: KernelOptions) -> str:
    """Return the text whose hash names a file.

    This is a stored format, so it names each field: one that is added to these types loses no tuning. To make
    a new field count, append it only where it differs from its default, as `expr` is.
    """

    def tensor(x: Strided | None) -> object:
        return x and [x.dtype, x.strides, x.conjugate, x.alignment, *x.lookups]

    operands = [tensor(x) for x in step.operands]
    fields = [step.extents, operands, tensor(step.output), step.compute, tensor(step.addend)]
    if step.expr:
        ops = [[op.function, op.dtype, op.arguments, op.operand, op.text] for op in step.expr.ops]
        fields.append([ops, step.expr.reduction])
    if step.action:
        fields.append(step.action)
    if step.parts:
        fields.append(step.parts)
    device = [gpu.name, gpu.capability, gpu.multiprocessors, gpu.shared_bytes, gpu.triton]
    return json.dumps([device, fields, options.precision])


class AutotuneCache:
    """One GPU's tuned choices. A file is named by a hash of the GPU, the contraction and the precision."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    @cached_property
    def _file_names(self) -> set[str]:
        """The folder's listing, read once so that a step that was never tuned costs no system call."""
        with suppress(OSError):
            return set(os.listdir(tuned_folder()))
        return set()

    def _file_name(self, contraction: Contraction, options: KernelOptions) -> str:
        key = _key(self.gpu, contraction, options)
        return hashlib.sha256(key.encode()).hexdigest()[:32] + ".json"

    def choose(self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float) -> Choice:
        """Return the tuned choice if there is one, or else the default. `runs=0` asks never to specialise."""
        winner = self._saved(contraction, options, scratch) if runs else None
        return winner or default_choice(contraction, self.gpu, options, scratch, runs)

    def _saved(self, contraction: Contraction, options: KernelOptions, scratch: int) -> Choice | None:
        if not self._file_names:  # nothing was ever tuned, which spares the hash
            return None
        name = self._file_name(contraction, options)
        if name not in self._file_names:
            return None
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((tuned_folder() / name).read_bytes())
            for choice in candidates(contraction, self.gpu, options, scratch):
                if saved["version"] == VERSION and _as_json(choice) == saved["choice"]:
                    return choice
        return None

    def put(self, contraction: Contraction, options: KernelOptions, choice: Choice) -> None:
        name = self._file_name(contraction, options)
        tuned_folder().mkdir(parents=True, exist_ok=True)
        saved = {"version": VERSION, "gpu": self.gpu.name, "choice": _as_json(choice)}
        write_text(tuned_folder() / name, json.dumps(saved))
        self._file_names.add(name)
