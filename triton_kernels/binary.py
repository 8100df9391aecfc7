"""A compiled kernel, as data that can be cached and launched without Triton."""

from typing import NamedTuple


class Binary(NamedTuple):
    name: str
    cubin: bytes
    parameters: tuple[int, ...]  # the bytes of each, read from the PTX: ours, then Triton's own
    shared_bytes: int
    global_scratch: int  # bytes for each block, passed in Triton's first own parameter
    registers: int
    spill_bytes: int
    ptx: str = ""  # these two only on request
    sass: str = ""
