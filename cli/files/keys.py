"""Expands `{k}` in a member's name to the keys that it matches, and fills each key into the other names."""

import os
import re
from collections.abc import Sequence

from ...planner.errors import EinsumError
from ...planner.text import shorten
from ...runtime.arrays.formats.containers import WITH_PATHS, container_at
from .inputs import Inputs
from .names import PLACEHOLDER, STANDARD, is_glob, longer_members, resolve, show_members
from .ordering import natural_order
from .outputs import target_of
from .targets import OutputTarget, array_target


def keys_of(texts: Sequence[str], inputs: Inputs) -> list[str] | None:
    """Return the keys of the first input that is a pattern, in natural order, or None if no input is one.

    A member whose real name has the placeholder is that member.
    """
    for name in filter(None, map(resolve, texts)):
        if PLACEHOLDER in (name.member or "") and container_at(name.path):
            assert name.member
            if not inputs.has_member(name.path, name.member):
                return _matching(name.path, name.member, inputs.members(name.path) or [])
    return None


def _matching(path: str, pattern: str, members: Sequence[str]) -> list[str]:
    if container_at(path) in WITH_PATHS:  # whose first slash is optional
        pattern, members = pattern.lstrip("/"), [x.lstrip("/") for x in members]
    first, *others = map(re.escape, pattern.split(PLACEHOLDER))
    expression = re.compile(f"{first}(?P<k>.+){'(?P=k)'.join(others)}", re.DOTALL)
    keys = [match["k"] for match in map(expression.fullmatch, members) if match]
    if not keys:
        listed = show_members(members) or "nothing"
        raise EinsumError(f"no array of {path} matches {pattern!r}; it holds {listed}")
    return sorted(keys, key=natural_order)


def input_for(text: str, key: str, inputs: Inputs) -> str:
    """Return an input's name for a key. A file whose real name has the placeholder keeps it.

    A key is data, so it may not leave its folder, match other files, or choose a member or a block.
    """
    name = resolve(text)
    kept = name.path if name else ""
    filled = _FilledName(kept, text.removeprefix(kept), key)
    found = resolve(filled.text)
    if not kept and filled.has_key_before(len(found.path if found else filled.text.partition(":")[0])):
        leaves_folder = os.pardir in key.split(os.sep) or (key.startswith(os.sep) and filled.is_key_at(0))
        if leaves_folder or (found.path == STANDARD if found else is_glob(key)):
            raise _unusable(key, text)
    if found and found.member is not None and filled.is_key_at(len(found.path)):
        raise _unusable(key, text)
    if found and found.block is not None:
        literals = (x for x in longer_members(found) if inputs.has_member(found.path, x[0]))
        _, block = next(literals, (found.member, found.block))
        if filled.key_opens(block):
            raise _unusable(key, text)
    return filled.text


def output_for(text: str, key: str) -> OutputTarget:
    """Return an output's target for a key.

    A key is data, so it may not choose a folder, a stream, a member or a block that the user did not type.
    """
    filled = _FilledName("", text, key)
    is_in_file_name = PLACEHOLDER in array_target(text).path
    is_path = os.sep in key or "\0" in key or key in (os.curdir, os.pardir)
    if is_in_file_name and (is_path or filled.text == STANDARD):
        raise _no_file_name(key)
    target = target_of(filled.text)
    if target.member and filled.is_key_at(len(target.path)):
        raise _no_file_name(key)
    if filled.key_opens(target.block or None):
        if not target.member:
            raise _no_file_name(key)
        target = array_target(filled.text)  # the brackets are part of the member's name
    return target


class _FilledName:
    """A name with a key in place of each placeholder, which tracks which characters came from the key."""

    def __init__(self, kept: str, pattern: str, key: str) -> None:
        self.text = kept + pattern.replace(PLACEHOLDER, key)
        self._marks = kept + pattern.replace(PLACEHOLDER, "\0" * len(key))  # no argument can hold a NUL

    def is_key_at(self, position: int) -> bool:
        return self._marks.startswith("\0", position)

    def has_key_before(self, position: int) -> bool:
        return "\0" in self._marks[:position]

    def key_opens(self, block: str | None) -> bool:
        """Return whether the bracket before the name's final block came from the key."""
        return block is not None and self.is_key_at(len(self.text) - len(f"[{block}]"))


def _unusable(key: str, text: str) -> EinsumError:
    return EinsumError(
        f"the key {shorten(key)!r} would make {text} another folder, member or block than it names; "
        "name that array in a command of its own"
    )


def _no_file_name(key: str) -> EinsumError:
    return EinsumError(
        f"the key {shorten(key)!r} cannot be part of a file's name; "
        f"write members instead, as in out.npz:{PLACEHOLDER}"
    )
