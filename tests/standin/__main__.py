"""The `einsum` command on the stand-in driver."""

import hashlib
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from triton_einsum.cli.main import main
from triton_einsum.runtime import compiler
from triton_einsum.runtime.driver import device

from .libcuda import Driver

driver = Driver()
variants = {}


def know(variant, cubin, shared):
    driver.variants[cubin] = {"variant": variant, "shared": shared, "code": hashlib.sha256(cubin).hexdigest()}


def watch_the_driver_launcher():
    """The stand-in cannot run a cubin, so it is told which launch each was compiled from."""
    binary, load, build = compiler.Compiler.binary, device.load_function, compiler.Compiler._compile

    def watched_binary(self, launch):
        variants[future := binary(self, launch)] = launch.variant()
        return future

    def watched_load(compiled):
        variant = next(
            x
            for future, x in variants.items()
            if future.done() and not future.exception() and future.result() == compiled
        )
        know(variant, compiled.cubin, compiled.shared_bytes)
        return load(compiled)

    def watched_build(self, variant, listings):
        driver.log(compiled=variant.name)
        return build(self, variant, listings)

    compiler.Compiler.binary, device.load_function, compiler.Compiler._compile = (
        watched_binary,
        watched_load,
        watched_build,
    )


def pretend_that_torch_has_a_gpu():
    """Its tensors stay on the host, where the stand-in's memory is."""
    import torch

    from triton_einsum.runtime import torch_device, triton_launcher

    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    facts = SimpleNamespace(name="Stand-in", major=9, minor=0, multi_processor_count=132)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": facts,
        "get_device_capability": (9, 0),
        "mem_get_info": (1 << 30, 1 << 30),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "current_stream": stream,
        "device": nullcontext(),
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, mock.Mock(return_value=answer))
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    empty, build = torch.empty, triton_launcher.compile_launch
    torch_device.torch.empty = lambda *size, device=None, **options: empty(*size, **options)

    def watched_build(variant, capability):
        kernel = build(variant, capability)
        know(variant, kernel.asm["cubin"], kernel.metadata.shared)
        return kernel

    triton_launcher.compile_launch = watched_build
    driver.config["eager"] = True


watch_the_driver_launcher()
if driver.config.get("torch"):
    pretend_that_torch_has_a_gpu()
if driver.config.get("no_bindings"):
    sys.modules["triton_einsum.runtime.driver.device"] = None
os.environ["TRITON_LIBCUDA_PATH"] = os.environ["LD_LIBRARY_PATH"]
exec(driver.config["python"]) if "python" in driver.config else main()
