"""An open h5py dataset as a source, which is read a block at a time."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from ...planner.language.network import Operand
from ...planner.memory.stage import Box
from ..extras import optional
from .blocks import Array, Bytes, as_block, index_of
from .dtypes import NotAnArray, dtype_name, numpy_dtype
from .tiles import Tiles, regular_starts


def filters_of(dataset: Any) -> list[int]:
    """The numbers of the filters that its chunks pass through. A checksum, too, needs a whole chunk."""
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]


def require_numbers(dataset: Any, name: str) -> None:
    """h5py shows these as Python objects, which they are not in the file."""
    if optional("h5py", "hdf5").check_string_dtype(dataset.dtype):
        raise NotAnArray(f"{name} holds text, not numbers")
    if dataset.dtype.hasobject:
        raise NotAnArray(f"{name} holds references or items of varying length, not an array of numbers")


class DatasetArray:
    """Its values are those of `numpy.asarray(dataset)`."""

    def __init__(self, dataset: Any) -> None:
        require_numbers(dataset, "an operand")
        self.operand = Operand(dataset.shape, dtype_name(dataset.dtype, "an operand"))
        self.identity: Hashable = id(dataset)
        self._fetch = partial(_fetch, dataset, self.operand.dtype)
        self.tiles = None
        if filters_of(dataset):
            self.tiles = Tiles(self.operand, regular_starts(dataset.shape, dataset.chunks), self._fetch)

    def read(self, box: Box, raw: Bytes) -> None:
        if self.tiles:
            self.tiles.read(box, raw)
        else:
            as_block(raw, box, self.operand)[...] = self._fetch(box)


def _fetch(dataset: Any, dtype: str, box: Box) -> Array:
    values: Array = dataset[index_of(box)]
    if values.dtype.kind == "V":
        return values.view(numpy_dtype(dtype))
    return values.astype(numpy_dtype(dtype), copy=False)
