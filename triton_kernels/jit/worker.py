"""Compile one launch to a `Binary`. This runs in the compiler's worker processes."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton

from ..launch import Binary, Launch, parameter_bytes
from .source import compile_launch


def build(launch: Launch, capability: int, listings: bool) -> Binary:
    """Compile a launch. With `listings`, the result also has the PTX and the SASS."""
    # Triton's own cache would keep a second copy, without bound, in a home that may be read-only.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        kernel = compile_launch(launch, capability)
        cubin, ptx = Path(folder, "kernel.cubin"), kernel.asm["ptx"]
        cubin.write_bytes(kernel.asm["cubin"])

        def dump(option: str) -> str:
            tools = os.path.dirname(triton.knobs.nvidia.nvdisasm.path)
            command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
            return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": tools})

        usage = dict(re.findall(r"(\w+):(\d+)", dump("-res-usage")))
        return Binary(
            name=kernel.metadata.name,
            cubin=kernel.asm["cubin"],
            parameters=parameter_bytes(ptx),
            shared_bytes=kernel.metadata.shared,
            global_scratch=kernel.metadata.global_scratch_size,
            registers=int(usage["REG"]),
            spill_bytes=int(usage["STACK"]),
            tensor_columns=kernel.metadata.tmem_size or 0,
            ptx=ptx if listings else "",
            sass=dump("-sass") if listings else "",
        )
