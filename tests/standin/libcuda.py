"""A stand-in for libcuda.so.1, under the real cuda-bindings and Triton's real launcher.

A generated C library forwards each driver function to `Driver`, where memory is the host's and a launch
runs under Triton's interpreter. Launches are put off until something waits for them, so a missing wait
shows as a wrong result. `python -m tests.standin` is the `einsum` command on top of it.
"""

import ctypes
import inspect
import itertools
import json
import os
import re
import subprocess
import threading
import time
import traceback
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from triton_einsum.triton_kernels.launch import Pointer, Variable, map_leaves

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT, NOT_SUPPORTED = (
    1,
    2,
    100,
    101,
    201,
    801,
)
_ARGUMENTS = 11
_FORWARD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
int (*forward)(const char *, unsigned long *);
#define FUNCTION(name, base) int name(%s) { unsigned long all[] = {%s}; return forward(base, all); }
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    *found = dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
    if (status) *status = !*found;
    return 0;
}
"""


def build(folder):
    """With every function that we or Triton's launcher name, under each of its versioned names."""
    backend = Path(find_spec("triton").origin).parent / "backends/nvidia"
    text = "".join(path.read_text() for path in backend.glob("driver.*") if path.suffix in (".c", ".py"))
    names = {*re.findall(r"\bcu[A-Z][A-Za-z0-9]+", text), *(x for x in vars(Driver) if x.startswith("cu"))}
    letters = [f"a{i}" for i in range(_ARGUMENTS)]
    source = _SOURCE % (", ".join(f"unsigned long {x}" for x in letters), ", ".join(letters))
    for name in sorted(names - {"cuGetProcAddress"}):
        source += "".join(f'FUNCTION({name}{suffix}, "{name}")\n' for suffix in ("", "_v2", "_v3"))
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        folder / "libcuda.so.1",
        "-xc",
        "-",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def _put(address, kind, value):
    kind.from_address(address).value = value


def _int(register):
    return register & 0xFFFFFFFF


class Driver:
    """Set up by STANDIN, a JSON object: gpus, capability, memory, fail (function to result), log, eager,
    and most_blocks, above which a launch is not run.
    """

    def __init__(self):
        self.config = {"gpus": 1, "capability": 90, "memory": 1 << 30, "fail": {}} | json.loads(
            os.environ.get("STANDIN", "{}")
        )
        self.variants = {}  # cubin to the launch variant that it was compiled from, and its parameters' sizes
        self.handles, self.numbers = {}, itertools.count(4096, 16)
        self.memory, self.pinned, self.queue, self.done = {}, {}, [], 0
        self.local, self.lock = threading.local(), threading.RLock()
        self.callback = _FORWARD(self.forward)
        ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "forward").value = ctypes.cast(
            self.callback, ctypes.c_void_p
        ).value

    def forward(self, name, arguments):
        function = getattr(self, name.decode(), None)
        if function is None or name.decode() in self.config["fail"]:
            return self.config["fail"].get(name.decode(), NOT_SUPPORTED)
        needs_context = re.match(rb"cu(Mem|Launch|Stream|Event|Module|Func|CtxSync)", name)
        if needs_context and not self.config.get("eager") and not getattr(self.local, "context", 0):
            return INVALID_CONTEXT
        try:
            with self.lock:
                return function(*arguments[: len(inspect.signature(function).parameters)]) or 0
        except Exception:
            traceback.print_exc()
            return INVALID_VALUE

    def log(self, **event):
        if path := self.config.get("log"):
            with open(path, "a") as file:
                print(json.dumps(event), file=file)

    def handle(self, out, value):
        self.handles[number := next(self.numbers)] = value
        _put(out, ctypes.c_uint64, number)

    def run_until(self, count):
        from triton_einsum.triton_kernels.kernels.interpreter import interpret

        while self.done < count:
            launch, addresses = self.queue[self.done]
            for address in addresses if not self.config.get("eager") else ():
                assert self.holds(self.memory, address, 1), f"{launch.name} runs after its memory was freed"
            interpret(launch, addresses)
            self.done += 1

    @staticmethod
    def holds(blocks, address, size):
        return any(start <= address <= start + block.size - size for start, block in blocks.items())

    def cuInit(self, flags):
        return NO_DEVICE if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else 0

    def cuDriverGetVersion(self, out):
        _put(out, ctypes.c_int, 13000)

    def cuDeviceGetCount(self, out):
        _put(out, ctypes.c_int, self.config["gpus"])

    def cuDeviceGet(self, out, index):
        _put(out, ctypes.c_int, _int(index))
        return INVALID_DEVICE * (_int(index) >= self.config["gpus"])

    def cuDeviceGetName(self, out, size, device):
        name = f"Stand-in {_int(device)}\0".encode()
        ctypes.memmove(out, name, len(name))

    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = divmod(self.config["capability"], 10)
        _put(
            out,
            ctypes.c_int,
            {16: 132, 75: major, 76: minor, 81: 228 << 10, 97: 227 << 10}.get(_int(attribute), 1024),
        )

    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, ctypes.c_uint64, 16 + _int(device))

    def cuCtxSetCurrent(self, context):
        self.local.context = context

    def cuCtxGetCurrent(self, out):
        _put(out, ctypes.c_uint64, getattr(self.local, "context", 0))

    def cuCtxSynchronize(self):
        self.run_until(len(self.queue))

    def held(self):
        return sum(block.size for block in self.memory.values())

    def cuMemGetInfo(self, free, total):
        _put(free, ctypes.c_uint64, self.config["memory"] - self.held())
        _put(total, ctypes.c_uint64, self.config["memory"])

    def cuMemAlloc(self, out, size):
        if self.held() + size > self.config["memory"]:
            return OUT_OF_MEMORY
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        self.log(held=self.held(), context=self.local.context)
        _put(out, ctypes.c_uint64, block.ctypes.data)

    def cuMemFree(self, address):
        del self.memory[address]

    def cuMemHostAlloc(self, out, size, flags):
        block = np.empty(size, np.uint8)
        self.pinned[block.ctypes.data] = block
        self.log(pinned=size)
        _put(out, ctypes.c_uint64, block.ctypes.data)

    def cuStreamCreate(self, out, flags):
        self.handle(out, [])

    def cuStreamWaitEvent(self, stream, event, flags):
        count = self.handles[event]["after"]
        self.handles[stream].append(lambda: self.run_until(count))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        assert self.holds(self.memory, target, size) and self.holds(self.pinned, source, size)
        self.log(uploaded=size)
        self.handles[stream].append(lambda: ctypes.memmove(target, source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        assert self.holds(self.memory, source, size) and self.holds(self.pinned, target, size)
        self.handles[stream].append(lambda: ctypes.memmove(target, source, size))

    def cuStreamSynchronize(self, stream):
        if not stream:
            return self.cuCtxSynchronize()
        while self.handles[stream]:
            self.handles[stream].pop(0)()

    def cuEventCreate(self, out, flags):
        self.handle(out, {})

    def cuEventRecord(self, event, stream):
        self.handles[event].update(after=len(self.queue), time=time.perf_counter())

    def cuEventElapsedTime(self, out, start, stop):
        assert self.done >= self.handles[stop]["after"]
        _put(out, ctypes.c_float, 1e3 * (self.handles[stop]["time"] - self.handles[start]["time"]))

    def cuModuleLoadData(self, out, image):
        (known,) = (x for cubin, x in list(self.variants.items()) if _starts_with(image, cubin))
        self.handle(out, known)

    def cuModuleGetFunction(self, out, module, name):
        assert ctypes.string_at(name).decode() == self.handles[module]["variant"].name
        self.handle(out, self.handles[module] | {"allowed": 48 << 10})

    def cuModuleUnload(self, module):
        pass

    def cuFuncGetAttribute(self, out, attribute, function):
        _put(out, ctypes.c_int, 1024 if _int(attribute) == 0 else 0)

    def cuFuncSetCacheConfig(self, function, config):
        pass

    def cuFuncSetAttribute(self, function, attribute, value):
        if _int(attribute) == 8:
            self.handles[function]["allowed"] = _int(value)

    def cuLaunchKernel(self, function, x, y, z, threads, one, other, shared, stream, table, extra):
        known = self.handles[function]
        variant = known["variant"]
        assert (_int(z), _int(threads), _int(one), _int(other), stream) == (1, 32 * variant.warps, 1, 1, 0)
        assert known["shared"] == _int(shared) <= known["allowed"] and _int(x) > 0 < _int(y) < 65536
        cells, addresses = iter((ctypes.c_uint64 * len(variant.parameters())).from_address(table)), []

        def given(leaf):
            if isinstance(leaf, Pointer):
                addresses.append(ctypes.c_uint64.from_address(next(cells)).value)
                return replace(leaf, slot=len(addresses) - 1)
            if isinstance(leaf, Variable):
                kind = {"i32": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64}[leaf.type]
                return replace(leaf, value=kind.from_address(next(cells)).value)
            return leaf

        launch = variant._replace(grid=(_int(x), _int(y)), arguments=map_leaves(given, variant.arguments))
        self.log(launched=variant.name, code=known["code"])
        if launch.grid[0] <= self.config.get("most_blocks", 2**31):
            self.queue.append((launch, addresses))
        if self.config.get("eager"):
            self.cuCtxSynchronize()

    def cuLaunchKernelEx(self, config, function, table, extra):
        sizes = (ctypes.c_uint32 * 7).from_address(config)
        self.cuLaunchKernel(function, *sizes, ctypes.c_uint64.from_address(config + 32).value, table, extra)


def _starts_with(address, data):
    """Reads no further than the two agree."""
    return all(
        ctypes.string_at(address + i, len(data[i : i + 64])) == data[i : i + 64]
        for i in range(0, len(data), 64)
    )
