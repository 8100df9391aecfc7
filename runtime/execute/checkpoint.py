"""A folder from which a killed job resumes, block by block.

    checkpoint.json   the `Manifest`, with the saved plan, each input's fingerprint, and the options
    stage-S.npy       the output of stage S, filled block by block
    done-S-B          exists once block B of stage S is on disk, and holds that block's checksum
    sum-S-P           the accumulator of the slices from position P, as a .npy array; then 8 bytes with the
                      first position that is not in it; then the checksum of both

A checksum is 4 bytes of CRC-32, and numbers are little-endian. What fails its checksum is computed again.
If the plan says `stripped`, stage 0 and its accumulators have a scaled dtype: see `planner/steps/scaled.py`.

Every release resumes from every earlier version. A change needs a migration in `compat/checkpoints.py`.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from ...planner import saved
from ...planner.errors import EinsumError
from ...planner.ir.graph import Graph
from ...planner.ir.network import Operand
from ...planner.plan import GraphPlan
from ..arrays.blocks import Source
from ..arrays.file_array import FileArray, npy_header
from ..compat import plans
from ..folders import replacing, require_disk
from .manifest import Manifest, fingerprint
from .saved_progress import StageProgress

FORMAT, VERSION = "triton-einsum checkpoint", 3
_DATA_FILES = r"stage-\d+\.npy|(done|sum)-\d+-\d+"
_BLOCK_BYTES = 512  # the unit of `st_blocks`


class Checkpoint:
    """One job's checkpoint, which is also the `Store` of its stages. While it is `held`, the job

    1. asks for the `saved_plan`, and makes a plan if there is none;
    2. calls `begin` with that plan;
    3. runs each stage into its `stage_file`, with its `progress`;
    4. calls `remove`, once the result is safe.
    """

    def __init__(
        self,
        folder: str,
        graph: Graph,
        sources: Mapping[str, Source],
        precision: str,
        purpose: Mapping[str, Any] | None = None,
    ) -> None:
        """Describe the job. `purpose` holds whatever else must stay the same, such as a program's text."""
        self._manifest = Manifest(folder, "checkpoint.json", FORMAT, VERSION, _DATA_FILES)
        self.folder, self._graph = self._manifest.folder, graph
        self._inputs = [sources[name] for name, _ in graph.inputs]
        self._fingerprints = list(map(fingerprint, self._inputs))
        self._network = network = graph.nodes[0].op
        self._options = {
            "precision": precision,
            "conjugate": [x.conjugate for x in network.operands],
            "out_dtype": network.out_dtype,
            **(purpose or {}),
        }
        self._restart_reason: str | None = None  # why the saved progress cannot be used

    def held(self) -> AbstractContextManager[None]:
        return self._manifest.held()

    def saved_plan(self) -> GraphPlan | None:
        """Return the plan to resume, or None if a new one is needed."""
        stored = self._manifest.read(data_comes_first=False)
        if stored is None:
            return None
        with self._manifest.parsing():
            if stored["version"] == VERSION:
                return self._checked_plan(stored)
            from ..compat.checkpoints import upgrade_data_files, upgraded

            fields, self._restart_reason = upgraded(stored, self._network, self._inputs, self._fingerprints)
            plan = self._checked_plan(fields)
        if plan and not self._restart_reason:
            upgrade_data_files(stored, self.folder, plan)
        return plan

    def _checked_plan(self, fields: dict[str, Any]) -> GraphPlan | None:
        """Return the manifest's plan, and raise an error if it was made for another job."""
        plan = None if fields["plan"] is None else self._plan_from(fields["plan"])
        if fields["options"] != self._options or len(fields["inputs"]) != len(self._inputs):
            raise self._manifest.changed("the options", "them")
        inputs = fields["inputs"]
        if plan is None:
            from ..compat.checkpoints import with_recast_scalars

            inputs = with_recast_scalars(inputs, self._inputs, self._fingerprints)
        for source, was, now in zip(self._inputs, inputs, self._fingerprints):
            if was != now:
                raise self._manifest.changed("the inputs", "them", f" ({source.operand.name})")
        return plan

    def _plan_from(self, stored: dict[str, Any]) -> GraphPlan | None:
        """Return the saved plan, or None if it is an earlier release's and must be made again."""
        advice = "run the job as it was, or remove the folder to start again"
        try:
            return saved.from_json(
                plans.upgraded(stored), self._graph, f"the checkpoint in {self.folder}", advice
            )
        except EinsumError:
            from ..compat.checkpoints import reason_to_replan

            self._restart_reason = reason_to_replan(self._options)
            if not self._restart_reason:
                raise
        return None

    @property
    def warning(self) -> str | None:
        """The warning that `begin` discards the saved progress, if it does."""
        return (
            self._restart_reason and f"starting again: the checkpoint in {self.folder} {self._restart_reason}"
        )

    def begin(self, plan: GraphPlan) -> None:
        """Write the manifest, after discarding any progress that cannot be used."""
        if self._restart_reason:
            self._manifest.discard_data()
        self._manifest.write(
            {"plan": saved.to_json(plan), "inputs": self._fingerprints, "options": self._options}
        )
        self._stages = plan.stages

    def require_room(self, size: int) -> None:
        """Refuse a disk that cannot hold every stage's file, since none is released.

        The blocks that an earlier run has written count as room. The rest of its files is sparse.
        """
        written = sum(x.stat().st_blocks * _BLOCK_BYTES for x in self.folder.glob("stage-*.npy"))
        require_disk(self.folder, max(0, sum(x.stage.network.result.bytes for x in self._stages) - written))

    def stage_file(self, number: int, operand: Operand) -> FileArray:
        """Return a stage's output. If it is missing or has the wrong size, start it again."""
        path = self.folder / f"stage-{number}.npy"
        file, progress = FileArray.at(str(path), operand), self.progress(number)
        if not path.exists() or path.stat().st_size != file.end:
            for block in range(progress.stage.blocks):  # a listing for each of thousands of stages is slow
                progress.marker(block).unlink(missing_ok=True)
            with replacing(path, durable=True, private=True) as partial:
                FileArray.create(partial, operand)
        with path.open("r+b") as stream:  # no block's checksum covers the header
            stream.write(npy_header(operand))
        return file

    def progress(self, number: int) -> StageProgress:
        """Return how far a stage has come. Call `begin` first."""
        return StageProgress(self.folder, number, self._stages[number].stage)

    def release(self, file: FileArray) -> None:
        """Keep the file: after a kill, a stage whose output is gone would be computed again."""

    def remove(self) -> None:
        """Remove the checkpoint's files. The manifest goes last, since data without one would be refused."""
        self._manifest.discard_data()
        self._manifest.remove()
