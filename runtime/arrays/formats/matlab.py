"""How MATLAB lays out its variables in a version 7.3 file, which is HDF5 after a header of text.

MATLAB's arrays are in Fortran order, so a 2x3 matrix is a dataset of shape (3, 2).
"""

from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from .hdf5_links import text_attribute

_HEADER = b"MATLAB "
DTYPES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_PRIVATE_GROUPS = (b"#refs#/", b"#subsystem#/")  # the contents of cells and of objects


def is_matlab_file(file: Any) -> bool:
    if not file.userblock_size:
        return False
    with open(file.filename, "rb") as stream:
        return stream.read(len(_HEADER)) == _HEADER


def is_variable(dataset: Any) -> bool:
    return "MATLAB_class" in dataset.attrs or is_matlab_file(dataset.file)


def is_listed(path: bytes, dataset: Any) -> bool:
    """Return whether a dataset of a MATLAB file is a numeric variable or a numeric field of one."""
    if path.startswith(_PRIVATE_GROUPS) or dataset.dtype.hasobject:
        return False
    parent = dataset.file[b"/" + path.rpartition(b"/")[0]]
    return "MATLAB_sparse" not in parent.attrs and _class_of(dataset) in ("", *DTYPES)


def require_numbers(item: Any, name: str) -> None:
    """Raise an error for a sparse or non-numeric variable. A struct passes, since its fields can be named."""
    kind = "sparse" if "MATLAB_sparse" in item.attrs else _class_of(item)
    if kind not in ("", *DTYPES) and not (kind == "struct" and hasattr(item, "keys")):
        raise not_numbers(name, kind)


def not_numbers(name: str, kind: str) -> EinsumError:
    """Return the error for a variable of a class that is not read."""
    if kind == "sparse":
        return EinsumError(f"{name} is a sparse MATLAB matrix; save full() of it instead")
    return EinsumError(f"{name} is a MATLAB {kind}, not an array of numbers; save it as one")


def is_logical(dataset: Any) -> bool:
    return _class_of(dataset) == "logical"


def empty_array(dataset: Any) -> tuple[tuple[int, ...], str] | None:
    """Return an empty variable's shape and dtype, or None. Its dataset holds its size in place of data."""
    if not np.any(dataset.attrs.get("MATLAB_empty", 0)):
        return None
    shape = tuple(map(int, np.ravel(dataset[()])))
    if 0 not in shape or min(shape) < 0:
        raise ValueError(f"an empty variable has size {shape}")
    return shape, DTYPES[_class_of(dataset) or "double"]


def _class_of(item: Any) -> str:
    return text_attribute(item, "MATLAB_class")
