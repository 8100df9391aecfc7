"""A folder from which a killed job resumes.

    checkpoint.json   the format's version, the plan, and what identifies each input
    stage-S.npy       stage S's output, filled block by block
    done-S-B          exists once block B of it is on disk
    sum-S-P           a .npy total of the slices from position P, then 8 bytes: the first position not in it

Every release must resume from every earlier version: add a migration here when the format changes.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..planner import saved
from ..planner.errors import EinsumError
from ..planner.network import Network, Operand
from ..planner.plan import Plan
from .arrays import Source, pieces, read_block, whole
from .device import Buffer, wait
from .file_array import FileArray, stamp_of
from .folders import locked, replacing, sync, write_text
from .runner import Runner

FORMAT, VERSION = "triton-einsum checkpoint", 1
_OURS = re.compile(r"stage-\d+\.npy|(done|sum)-\d+-\d+|\..*\.partial")
_WORK_PER_SAVE = 4  # a total is saved again once its slices have taken this many times as long as saving


def fingerprint(source: Source) -> dict[str, Any]:
    """A file is known by its size, its time and the ends of the array; anything else by all of its data."""
    operand, status = source.operand, getattr(source, "status", None)
    boxes = [box for box, _, _ in pieces(whole(operand.shape), operand)]
    digest = hashlib.sha256()
    for box in boxes[:1] + boxes[-1:] if status else boxes:
        digest.update(read_block(source, box).tobytes())
    place = [*stamp_of(status), getattr(source, "place", None)] if status else None
    return {"file": json.loads(json.dumps(place)), "sha256": digest.hexdigest()}


class Checkpoint:
    def __init__(self, folder: str, network: Network, inputs: Sequence[Source], precision: str) -> None:
        self.folder, self._inputs = Path(folder).absolute(), inputs
        self._file = self.folder / "checkpoint.json"
        self._network = network
        options = {"precision": precision, "conjugate": [x.conjugate for x in network.operands]}
        self._job = {"inputs": [fingerprint(source) for source in inputs], "options": options}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.folder, wait=False))
            except BlockingIOError:
                raise EinsumError(f"another job is using the checkpoint in {self.folder}") from None
            except (FileExistsError, NotADirectoryError, PermissionError) as error:
                raise EinsumError(
                    f"cannot make the checkpoint's folder {self.folder}: {error.strerror}"
                ) from error
            try:
                yield
            finally:
                with suppress(OSError):  # it is empty only if the job is done, or never began
                    self.folder.rmdir()

    def saved_plan(self) -> Plan | None:
        """The plan to resume, or None for a new checkpoint."""
        if not self._file.exists():
            if not all(name.endswith(".partial") for name in os.listdir(self.folder)):
                raise EinsumError(f"{self.folder} is not a checkpoint and is not empty; name a new folder")
            return None
        advice = "restore them, or remove the folder to start again"
        try:
            state = json.loads(self._file.read_bytes())
            if (state["format"], state["version"]) != (FORMAT, VERSION):
                raise EinsumError(
                    f"{self._file} has format version {state['version']!r}, "
                    f"and this release reads {VERSION}; upgrade triton-einsum"
                )
            plan = saved.from_json(state["plan"], self._network, f"the checkpoint in {self.folder}")
            if state["options"] != self._job["options"] or len(state["inputs"]) != len(self._inputs):
                raise EinsumError(f"the options changed since the checkpoint in {self.folder}; {advice}")
            for source, was, now in zip(self._inputs, state["inputs"], self._job["inputs"]):
                if was != now:
                    raise EinsumError(
                        f"the inputs changed since the checkpoint in {self.folder} "
                        f"({source.operand.name}); {advice}"
                    )
        except EinsumError:
            raise
        except (KeyError, TypeError, ValueError):
            raise EinsumError(f"{self._file} is damaged; remove the folder to start again") from None
        return plan

    def begin(self, plan: Plan) -> None:
        state = {"format": FORMAT, "version": VERSION, "plan": saved.to_json(plan), **self._job}
        write_text(self._file, json.dumps(state), durable=True)

    def stage_file(self, number: int, operand: Operand) -> FileArray:
        path = self.folder / f"stage-{number}.npy"
        file = FileArray.at(str(path), operand)
        if not path.exists() or path.stat().st_size != file.end:
            for marker in self.folder.glob(f"done-{number}-*"):
                marker.unlink()
            with replacing(path, durable=True) as partial:
                FileArray.create(partial, operand)
        return file

    def progress(self, number: int) -> "Progress":
        return Progress(self.folder, number)

    def remove(self) -> None:
        for path in self.folder.iterdir():
            if _OURS.fullmatch(path.name):
                path.unlink()
        self._file.unlink()


class Progress(NamedTuple):
    """One stage's part of a checkpoint. It is all on disk, so a cluster's workers keep it up themselves."""

    folder: Path
    stage: int

    def has_block(self, block: int) -> bool:
        return (self.folder / f"done-{self.stage}-{block}").exists()

    def finish_block(self, block: int, starts: Sequence[int]) -> None:
        """`starts` has the first position of each total that went into the block."""
        sync(self.folder / f"stage-{self.stage}.npy")
        (self.folder / f"done-{self.stage}-{block}").touch()
        for start in starts:
            self._total_path(start).unlink(missing_ok=True)

    def _total_path(self, start: int) -> Path:
        return self.folder / f"sum-{self.stage}-{start}"

    def add_up(self, runner: Runner, positions: range, then: int | None = None) -> Buffer:
        """`Runner.add_up`, from the last saved total, saving it as it grows."""
        device, path = runner.device, self._total_path(positions.start)
        operand = runner.total_operand(positions.start // runner.stage.slices_per_block)
        box, total, first = whole(operand.shape), None, positions.start
        file = FileArray.at(str(path), operand)
        if path.exists() and path.stat().st_size == file.end + 8:
            with path.open("rb") as stream:
                reached = int.from_bytes(os.pread(stream.fileno(), 8, file.end), "little")
            if positions.start < reached <= positions.stop:
                first, (total, transfer) = reached, device.load(file, box, runner.monitor.moved)
                wait(transfer)
                runner.monitor.slices_skipped += first - positions.start
        next_save = 0.0

        def save(reached: int, buffer: Buffer) -> None:
            nonlocal next_save
            # A whole block's total is about to be written as the block itself.
            if reached - positions.start == runner.stage.slices_per_block or time.monotonic() < next_save:
                return
            device.synchronize()
            start = time.monotonic()
            with runner.monitor.phase("write"), replacing(path, durable=True) as partial:
                wait(device.store(buffer, FileArray.create(partial, operand), box, runner.monitor.moved))
                with open(partial, "ab") as stream:
                    stream.write(reached.to_bytes(8, "little"))
            next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - start)

        return runner.add_up(range(first, positions.stop), total, then, save)
