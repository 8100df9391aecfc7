"""Updates members and blocks of an existing file, as for `-o 'all.npy[1]'`.

The file is copied with the changes, in one pass for all of them, and the copy then replaces it. If the job
read that file and another process has since written the same target, the update fails.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple, cast

import numpy as np

from ...planner.dtypes import is_integral
from ...planner.errors import EinsumError
from ...planner.ir.network import Operand
from ...planner.promotion import holds_kind_of
from ...planner.text import show_shape
from ...runtime.arrays.blocks import Array, MappedSource, Source, blocks, copy
from ...runtime.arrays.dtypes import numpy_dtype
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.formats.containers import module_of
from ...runtime.arrays.formats.library_array import LibraryArray, ascending, ranges_in_array
from ...runtime.arrays.formats.npy import is_npy
from ...runtime.arrays.workspace import Workspace
from .indices import parse_index
from .inputs import Inputs, probing
from .names import Name, readings
from .origins import FileVersion
from .quantized import require_unscaled_target
from .targets import OutputTarget, array_target, names_format, suffix_of

_LIKE_AN_INDEX = re.compile(r"[-+\d\s:,.…\[\]]+")


class TargetBlock(NamedTuple):
    """The block that an `OutputTarget` names, within its array as that is now."""

    name: str  # as typed
    array: Operand
    indices: list[range | int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(x) for x in self.indices if isinstance(x, range))

    def check(self, result: Operand) -> None:
        """Raise an error if a result's shape or kind of dtype does not fit this block."""
        if result.shape != self.shape:
            raise EinsumError(
                f"{self.name} is {show_shape(self.shape)}, but the result is {show_shape(result.shape)}"
            )
        if not holds_kind_of(self.array.dtype, result.dtype):
            raise EinsumError(
                f"{self.name} holds {self.array.dtype}, which cannot take a {result.dtype} result"
            )

    def placed(self, result: Source) -> Iterator[tuple[tuple[slice, ...], Array]]:
        """Yield each piece of a result as ascending slices of the array, and values in the array's dtype."""
        self.check(result.operand)
        for box, block in blocks(result):
            picks = ranges_in_array(self.indices, box)
            values = _rounded(block, self.array.dtype, self.name).reshape([len(x) for x in picks])
            backwards = tuple(axis for axis, x in enumerate(picks) if x.step < 0)
            yield tuple(map(ascending, picks)), np.flip(values, backwards)


@np.errstate(all="ignore")
def _rounded(block: Array, dtype: str, name: str, advice: str = "") -> Array:
    """Cast values to a dtype, or raise an error if one of them is out of its range."""
    rounded = block.astype(numpy_dtype(dtype), copy=False)
    fits = rounded == block if is_integral(dtype) else np.isfinite(rounded) == np.isfinite(block)
    if not fits.all():
        raise EinsumError(f"{name} holds {dtype}, which has no room for {block[~fits].flat[0]}{advice}")
    return rounded


def rounded_copy(result: FileArray, dtype: str, name: str, workspace: Workspace) -> FileArray:
    """Round an update to the dtype of the array that it replaces, as a block is."""
    rounding = partial(_rounded, dtype=dtype, name=name, advice="; to change its dtype, give --out-dtype")
    file = FileArray.create(workspace.path(), result.operand._replace(dtype=dtype))
    copy(MappedSource(result, dtype, rounding), file)
    return file


def block_target(text: str) -> OutputTarget | None:
    """Parse an output that is a block of an existing array.

    Returns None for any other output, such as a file or a member whose real name ends in brackets.
    """
    stems = [x for x in readings(text) if x.member is None and x.block and _LIKE_AN_INDEX.fullmatch(x.block)]
    for stem, _, block in () if os.path.lexists(text) else stems:
        if block and (array := _existing_array(stem, text)):
            target = array._replace(block=block)
            if target.member:
                require_unscaled_target(target)
            return target._replace(indices=tuple(block_of(target).indices))
    return None


def _existing_array(stem: str, text: str) -> OutputTarget | None:
    """Return the existing array that `stem` names, or None if `text` is not a block of one."""
    if os.path.isfile(stem) and is_npy(stem):
        return OutputTarget(stem)
    target = array_target(stem)
    if not target.member and stem.lower().endswith(".npy"):
        raise EinsumError(f"cannot write {text}: there is no array {stem} to write a block of; make it first")
    if not target.member and os.path.isfile(stem) and names_format(suffix_of(stem)):
        raise EinsumError(f"cannot write {text}: {stem} takes no block; write all of it, or use a .npy file")
    if not (target.member and os.path.isfile(target.path)):
        return None
    with probing() as inputs:
        is_literal = inputs.has_member(target.path, target.member + text.removeprefix(stem))
        if is_literal or not inputs.has_member(target.path, target.member):
            return None
        if target.kind == "npz" and target.member not in (inputs.members(target.path) or ()):
            return target._replace(member=target.member.removesuffix(".npy"))
        return target


def block_of(target: OutputTarget) -> TargetBlock:
    """Return a target's block, or raise an error if its array cannot be written into."""
    name = str(target)
    if "[" in target.block:
        raise EinsumError(f"cannot write {name}: an output takes one pair of brackets, and no list")
    with probing() as inputs:
        array = inputs.open_name(Name(target.path, target.member or None), target.array)
    operand = array.operand
    if isinstance(array, LibraryArray) and array.stored and array.stored.only_gaps:
        operand = operand._replace(dtype=array.stored.dtype)
    elif isinstance(array, LibraryArray) and (array.stored or array.stored_dtype):
        raise EinsumError(f"cannot write {name}: {target.array} is stored in another form than it is read in")
    if target.kind == "hdf5" and not module_of("hdf5").is_in_file(target.path, target.member):
        raise EinsumError(f"cannot write {name}: the data of {target.array} lie elsewhere; name that place")
    indices = parse_index(target.block, array.operand.shape, name)
    return TargetBlock(name, operand, cast(list[range | int], indices))


def rewrite(changes: Sequence[tuple[OutputTarget, FileArray]], new: str, workspace: Workspace) -> None:
    """Write a copy of one file to `new`, with these changes. Where blocks overlap, the later one wins."""
    path, kind = changes[0][0].path, changes[0][0].kind
    members = {target.member: array for target, array in changes if not target.block}
    parts = [(target, array) for target, array in changes if target.block]
    with Inputs(workspace, in_files=True) as inputs:
        if not kind:
            shutil.copyfile(path, new)
            stored = inputs.open_name(Name(new), path)
            assert isinstance(stored, FileArray)
            for target, array in parts:
                _write_block(stored, target, array)
        elif kind == "hdf5":  # in place, which keeps a dataset's attributes, chunks and filters
            module_of(kind).write(path, new, members)
            for target, array in parts:
                module_of(kind).write_block(new, target.member, block_of(target).placed(array))
        else:
            for target, array in parts:
                if target.member not in members:
                    source = inputs.open_name(Name(path, target.member), str(target))
                    members[target.member] = FileArray.create(
                        workspace.path(), source.operand._replace(order=())
                    )
                    copy(source, members[target.member])
                _write_block(members[target.member], target, array)
            module_of(kind).write(path, new, members)
        inputs.drop_warnings()


def _write_block(stored: FileArray, target: OutputTarget, result: FileArray) -> None:
    """Write a block through memory maps, since a column would otherwise take a call for each element.

    Each piece has its own map, which releases the pages that it has touched.
    """
    operand = stored.operand
    dtype = numpy_dtype(operand.dtype)
    order: Literal["C", "F"] = "F" if operand.order else "C"
    for place, values in block_of(target).placed(result):
        mapped = np.memmap(stored.path, f"V{dtype.itemsize}", "r+", stored.offset, operand.shape, order)
        mapped[place] = (values.byteswap() if stored.swapped else values).view(mapped.dtype)


def require_no_conflict(targets: Sequence[OutputTarget], read: FileVersion, workspace: Workspace) -> None:
    """Raise an error if any target in a changed file differs from the version that the job read.

    A change to the file's other members or blocks is no conflict, since a rewrite keeps those.
    """
    earlier = workspace.path()
    can_compare = not targets[0].is_whole_file and os.path.exists(targets[0].path) and read.copy_to(earlier)
    with Inputs(workspace, in_files=True) as inputs:
        for target in targets:
            if not (can_compare and _is_unchanged(target, earlier, inputs)):
                raise EinsumError(
                    f"{target} changed after this job had read its file, and that update would be lost; "
                    "run again"
                )
        inputs.drop_warnings()
    if can_compare:
        os.unlink(earlier)  # the new copy needs its room


def _is_unchanged(target: OutputTarget, earlier: str, inputs: Inputs) -> bool:
    try:
        was, now = (_array_in(path, target, inputs) for path in (earlier, target.path))
    except EinsumError:  # what cannot be read cannot be shown to be the same
        return False
    if was is None or now is None:
        return was is now
    if was.operand._replace(name="") != now.operand._replace(name=""):
        return False
    return all(x.tobytes() == y.tobytes() for (_, x), (_, y) in zip(blocks(was), blocks(now)))


def _array_in(path: str, target: OutputTarget, inputs: Inputs) -> Source | None:
    """Open the target's member or block in another copy of its file. Returns None for a new member."""
    if target.member and not inputs.has_member(path, target.member):
        return None
    return inputs.open_name(Name(path, target.member or None, target.block or None), str(target))
