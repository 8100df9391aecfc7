"""Finds the scale of a quantised tensor, whose stored numbers are not its values.

No format marks such a tensor. Each library names the scale after it, so the names tell.
"""

import os
import re
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from functools import lru_cache

from ...planner.dtypes import is_integral, itemsize
from ...planner.errors import EinsumError
from ...runtime.arrays.dtypes import NotAnArray
from ...runtime.arrays.file_array import identity_at
from ...runtime.arrays.formats.containers import WITH_PATHS, module_of
from .inputs import probing
from .names import Name
from .origins import Origin
from .targets import OutputTarget

# Patterns for the last part of a scale's name. `{}` stands for the last part of the tensor's name.
_OF_ANY_WEIGHT = (
    *("{}_scale", "{}_scale_inv"),  # compressed-tensors, ModelOpt and torchao; DeepSeek and transformers
    *("scale_{}", "qscale_{}"),  # ComfyUI and Intel's Neural Compressor; Mistral
    "{}.absmax",  # bitsandbytes in 4 bits, which may store its bytes as any dtype
)
# A norm or a plain dataset may have these too, so they count only beside integers or 8-bit floats.
_OF_CODES = (
    *_OF_ANY_WEIGHT,
    *("{}_scales", "{}_scaler", "{}.scale", "{}.scales", "{}.scale_inv", "{}.scale_weight", "{}._scale"),
)
# These do not name their tensor, so they count only beside bytes, or integers that are called a weight.
_OF_A_LAYER = (
    *("scale", "scales", "scale_inv"),  # GPTQ, AWQ, MLX and HQQ
    *("SCB", "_scale"),  # bitsandbytes in 8 bits; Quanto
)
# What a packed tensor's name has and its scale's lacks: weight_packed, gate_up_proj_blocks, _weight_qdata.
_PACKED = re.compile(r"_(packed|blocks|qdata|quantized|q)\Z|(?<=\._data)\._data\Z")
_SHARD = re.compile(r"(.*)-[0-9]+(-of-[0-9]+\.safetensors)")
_FILES_KEPT = 256  # more than a checkpoint has shards. Not measured.


def require_unscaled_target(target: OutputTarget) -> None:
    """Raise an error if the target is a quantised tensor, since its scale would apply to the new values."""
    if os.path.exists(target.path) and (scale := scale_of(target.path, target.kind, target.member)):
        raise EinsumError(
            f"cannot write {target}: it is quantised, and its scale {scale} would multiply the result; "
            "apply the scale with `einsum eval`, and write to another file"
        )


def require_unscaled_addend(origin: Origin, applied: Collection[str] = ()) -> None:
    """Raise an error if an addend is quantised, unless its scale is among the `applied` members."""
    for member in origin.members:
        scale = scale_of(member.path, member.kind, member.name)
        if scale and scale not in {x.lstrip("/") for x in applied}:
            raise EinsumError(
                f"cannot add to {member.operand.name}: it is quantised, and means nothing without its scale "
                f"{scale}; multiply the two in `einsum eval`"
            )


def scale_of(path: str, kind: str, member: str) -> str | None:
    """Return the name of a member's scale, among its attributes, in its file or in another shard, or None."""
    name = member.lstrip("/") if kind in WITH_PATHS else member
    own = _names(path, kind, identity_at(path))
    if name not in own:
        return None
    if kind == "hdf5" and (attribute := module_of(kind).unapplied_packing(path, member)):
        return str(attribute)
    holders = [own, *_other_shards(path, name)] if kind == "safetensors" else [own]

    def found(patterns: tuple[str, ...]) -> str | None:
        stems = ((x, re.split("[./]", x)[-1]) for x in (name, _PACKED.sub("", name)))
        names = (stem.removesuffix(last) + x.format(last) for stem, last in stems for x in patterns)
        return next((x for x in names if x != name and any(x in holder for holder in holders)), None)

    own_scale, layer_scale = found(_OF_CODES), found(_OF_A_LAYER)
    if not (own_scale or layer_scale):
        return None
    is_weight, code_bytes = name.endswith(("weight", "W_q")), _code_bytes(path, kind, member)
    if not code_bytes:
        return found(_OF_ANY_WEIGHT) if is_weight else None
    return own_scale or (layer_scale if is_weight or code_bytes == 1 else None)


def _code_bytes(path: str, kind: str, member: str) -> int:
    """Return the size of a member's elements if they are integers or floats of 8 bits or fewer, or else 0."""
    with probing() as inputs:
        try:
            source = inputs.open_name(Name(path, member), f"{path}:{member}")
        except NotAnArray:  # which in safetensors can only be a float of 4 or 6 bits
            return int(kind == "safetensors")
    dtype = source.operand.dtype
    if source.stored_dtype.startswith("float8"):
        return 1
    return itemsize(dtype) if is_integral(dtype) and dtype != "bool" else 0


@lru_cache(_FILES_KEPT)
def _names(path: str, kind: str, _identity: Hashable) -> frozenset[str]:
    """Return a file's names. They are cached by its identity, or one job for each member takes n^2 time."""
    if kind == "hdf5":
        return frozenset(module_of(kind).link_names(path))
    with probing() as inputs:
        return frozenset(inputs.members(path) or ())


def _other_shards(path: str, member: str) -> Iterator[frozenset[str]]:
    """Yield the names in each index that lists a file, and in the files that are numbered like it."""
    folder, own = os.path.split(os.path.abspath(path))
    numbered = _SHARD.fullmatch(own)
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        other = os.path.join(folder, name)
        is_index = ".safetensors.index" in name and name.endswith(".json")
        is_sibling = numbered and (match := _SHARD.fullmatch(name)) and match.groups() == numbered.groups()
        if (is_index or is_sibling) and os.path.isfile(other):
            with suppress(EinsumError):  # a file that is still being downloaded, say, tells nothing
                identity = identity_at(other)
                if is_sibling or _index(other, identity).get(member) == os.path.join(folder, own):
                    yield _names(other, "safetensors", identity)


@lru_cache(_FILES_KEPT)
def _index(path: str, _identity: Hashable) -> dict[str, str]:
    shards: dict[str, str] = module_of("shards").shards_of(path)
    return shards
