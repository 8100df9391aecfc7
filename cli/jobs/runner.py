"""Takes jobs from their plans to their delivered outputs.

An `Execution` is the cycle that every command shares: start, wait, look at the outputs, deliver.
`run_jobs` drives a list of them and delivers all or none. `batch.py` drives a stream, and delivers each.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from ...planner.errors import DoesNotFit
from ...planner.ir.graph import Graph
from ...planner.options import Options
from ...planner.plan import GraphPlan
from ...planner.text import plural, shorten, show_bytes
from ...runtime.arrays.blocks import Sink, read_block
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import Transfer, wait
from ...runtime.devices.resident import DeviceArray, DeviceValue
from ...runtime.execute.engine import Engine
from ...runtime.execute.executable import Executable, Store
from ...runtime.execute.monitor import Monitor
from ...runtime.execute.slices import Input
from ...runtime.executor import open_engine, prepare
from ...runtime.host import process_age
from ..display.progress import Display, note, show_phases
from ..files.names import PLACEHOLDER
from ..files.outputs import Destination, deliver_together
from .job import Job
from .overflow import OverflowWatch

if TYPE_CHECKING:
    from ...runtime.execute.checkpoint import Checkpoint
    from ...runtime.execute.iteration_checkpoint import IterationCheckpoint

# Two matches run at once if the limit is this many times each one's tensors, which leaves room for their
# scratch. Not measured.
_LEAST_ROOM = 8


class Execution:
    """One planned job, from its start to its finished outputs.

        execution.require_fit(prepare_graph)
        with execution.receiving() as sinks:
            execution.start(sinks)
            execution.finish()

    The outputs are delivered if that block ends well.
    """

    def __init__(
        self,
        job: Job,
        executable: Executable,
        workspace: Workspace,
        monitor: Monitor,
        checkpoint: "Checkpoint | None" = None,
        iterations: int = 0,
        values: Mapping[str, Input] | None = None,
    ) -> None:
        """Pair a job with its executable. After some `iterations`, it reads the `values` that they left."""
        self.job, self.plan, self._executable = job, executable.plan, executable
        self._workspace, self._monitor, self._checkpoint = workspace, monitor, checkpoint
        self._store: Store = checkpoint or workspace
        self._iterations, self._values = iterations, job.sources if values is None else values
        self._sinks: Mapping[str, Sink] = {}  # by the graph's outputs
        self._watch = OverflowWatch(job.sources)
        self._transfer: Transfer = []  # the last block, on its way from the device
        self._after_delivery = ExitStack()  # closing it puts the assignment in place

    @property
    def traffic(self) -> int:
        """The bytes of the outputs and of the inputs. An input that is named twice counts once."""
        arrays = self.plan.graph.arrays()
        read = {
            x.identity: x.operand
            for x in self._values.values()
            if not isinstance(x, DeviceValue | DeviceArray)
        }
        return sum(x.bytes for x in read.values()) + sum(arrays[x].bytes for x in self.plan.graph.outputs)

    def require_fit(self, prepare_graph: Callable[[Graph], Executable]) -> None:
        """Raise `DoesNotFit` if an integer output would wrap. This may run the job in a wider dtype."""
        job = self.job
        if not job.must_fit:
            return
        from .wrapping import require_fit

        scalars = job.equation.typed_scalars(job.request)
        try:
            require_fit(self.plan.graph, job.sources, scalars, prepare_graph, self._workspace)
        except DoesNotFit as error:
            if job.key is None:
                raise
            raise DoesNotFit(f"for {PLACEHOLDER} = {shorten(job.key)}: {error}") from None

    @contextmanager
    def receiving(self) -> Iterator[Mapping[str, Sink]]:
        """Yield a sink for each of the graph's outputs. All are delivered if the block ends well, or none."""
        graph = self.plan.graph
        with self._after_delivery:
            if self._checkpoint or len(graph.outputs) > 1:  # one output may replace another's input
                files = self.files()
                yield files
                with self._monitor.phase("write"):
                    deliver_together(self.deliveries(files))
                return
            (name,), (destination,) = graph.outputs, self.job.destinations.values()
            is_read_back = self.job.request.check or self.job.tree is not None
            seekable = self._executable.needs_seeking or is_read_back
            with destination.receiving(graph.arrays()[name], self._workspace, seekable) as sink:
                yield {name: sink}

    def files(self) -> dict[str, FileArray]:
        """Create a temporary file for each of the graph's outputs."""
        outputs = set(self.plan.graph.outputs)
        return {
            x.makes: self._store.stage_file(number, x.stage.network.result)
            for number, x in enumerate(self.plan.stages)
            if x.makes in outputs
        }

    def deliveries(self, files: Mapping[str, FileArray]) -> list[tuple[Destination, FileArray]]:
        return [(x, files[self.job.outputs[name]]) for name, x in self.job.destinations.items()]

    def start(self, sinks: Mapping[str, Sink], range_option: str = "--strip-exponent FILE") -> None:
        """Compute the outputs. The last block may still be on its way to its sink when this returns.

        `range_option` is how the user asks for a stripped exponent, which the warning of an overflow names.
        """
        job, self._sinks = self.job, sinks
        can_strip = not (job.request.is_program or job.graph.gradients or job.tree)
        result = "the result" if job.key is None else f"the result for {shorten(job.key)}"
        self._watch = OverflowWatch(job.sources, range_option if can_strip else None, result)
        in_files = self._executable.engine.needs_files or self._checkpoint is not None
        watched = self._watch.over(self.plan, sinks, in_files)
        self._transfer = self._executable.start(self._values, watched, self._monitor, self._store)

    def wait(self) -> None:
        with self._monitor.phase("write"):
            wait(self._transfer)

    def finish(self) -> None:
        """Wait for the outputs and look at them. An exception keeps them from being delivered."""
        self.wait()
        self._watch.report()
        job, files = self.job, cast(Mapping[str, FileArray], self._sinks)
        job.graph.require_fit(lambda name: read_block(files[name], ()).item())
        indices = None
        if job.tree:
            from .assignment import best_assignment

            indices = best_assignment(job, files)
        if job.request.check:
            from .check import verify

            verify(job, self.plan, files, self._workspace, self._iterations, indices)
        if indices is not None:
            from .assignment import writing_assignment

            self._after_delivery.enter_context(writing_assignment(job, indices))


def run_jobs(jobs: Sequence[Job], workspace: Workspace) -> None:
    """Plan and run one job, or the matches of one request, and deliver all of their outputs or none."""
    first = jobs[0]
    display = Display(exact=first.request.verbose)
    prepared = (
        _after_loop(first, workspace, display) if first.iterates else _planned(jobs, workspace, display)
    )
    with prepared as executions:
        _execute(executions, display)
    if display.slices_skipped:
        slices = plural(executions[0].plan.slices, "slice")
        note(f"resumed: {display.slices_skipped:,} of {slices} were already done")
    if first.request.verbose:
        matches = "" if first.key is None else f"{plural(len(jobs), 'match', 'matches')}; "
        note(f"{matches}time: {show_phases(display)}")


def _execute(executions: Sequence[Execution], display: Display) -> None:
    """Run each in turn. One is written while the next is computed, if the memory has room for both."""
    has_room = all(_LEAST_ROOM * x.plan.peak_bytes <= (x.plan.memory_limit or 0) for x in executions)
    running: deque[Execution] = deque()
    deliveries = []
    with ExitStack() as receiving:
        with display:
            display.begin(sum(x.plan.slices for x in executions), sum(x.traffic for x in executions))
            for execution in executions:
                if len(running) == (2 if has_room else 1):
                    running.popleft().finish()
                if len(executions) == 1:  # so it can write straight to its destination
                    execution.start(receiving.enter_context(execution.receiving()))
                else:
                    files = execution.files()
                    deliveries += execution.deliveries(files)
                    execution.start(files)
                running.append(execution)
            running[-1].wait()
        for execution in running:
            execution.finish()
    if deliveries:
        with display.phase("write"):
            deliver_together(deliveries)


@contextmanager
def _planned(jobs: Sequence[Job], workspace: Workspace, display: Display) -> Iterator[list[Execution]]:
    """Plan jobs that do not iterate. Only a lone job can have a checkpoint."""
    first, options = jobs[0], jobs[0].options
    checkpoint = _slice_checkpoint(first) if options.checkpoint else None
    with _engine_for(first, display, checkpoint) as engine:
        with display.phase("plan"):
            if first.key is None:
                executables = [prepare(first.graph, options, engine, checkpoint)]
            else:
                shared = cache(partial(prepare, options=options, engine=engine))
                executables = [shared(nameless(x.graph)) for x in jobs]
        executions = [Execution(*x, workspace, display, checkpoint) for x in zip(jobs, executables)]
        _announce(max((x.plan for x in executions), key=lambda x: x.slices), engine, first.request.verbose)
        for execution in executions:
            execution.require_fit(partial(prepare, options=_like(execution.plan, options), engine=engine))
        if checkpoint:
            checkpoint.begin(executions[0].plan)
            if checkpoint.warning:
                note(checkpoint.warning)
        yield executions


@contextmanager
def _after_loop(job: Job, workspace: Workspace, display: Display) -> Iterator[list[Execution]]:
    """Run a program's iterations, and yield the execution of the graph that follows them."""
    from ...runtime.execute.program import PreparedProgram

    options, compiled = job.options, job.program.compiled
    program, checkpoint = compiled.program, None
    if options.checkpoint:
        from ...runtime.execute.iteration_checkpoint import IterationCheckpoint

        checkpoint = IterationCheckpoint(options.checkpoint, compiled, job.program.arrays, options.precision)
    with _engine_for(job, display, checkpoint) as engine:
        with display.phase("plan"):
            loop = PreparedProgram(compiled, options, engine)
        body = [*compiled.bodies, *compiled.final_phases][0]
        _announce(loop.executable(body).plan, engine, job.request.verbose)
        done, saved = checkpoint.resumed() if checkpoint else (0, {})
        if checkpoint and checkpoint.warning:
            note(checkpoint.warning)
        with display:
            shown = program.until.side_texts if program.until and job.request.verbose else ()
            display.begin_iterations(done, program.repeat, bool(program.until), shown)
            done, values = loop.advance(job.program.arrays | saved, workspace, display, done, checkpoint)
        if program.until and job.request.verbose:
            note(f"{program.until.text} after {plural(done, 'iteration')}")
        final_phase = compiled.final_phase(done)
        job = job._replace(graph=final_phase.graph, sources=job.program.arrays, outputs=final_phase.makes)
        yield [
            Execution(job, loop.executable(final_phase), workspace, display, iterations=done, values=values)
        ]


@contextmanager
def _engine_for(
    job: Job, display: Display, checkpoint: "Checkpoint | IterationCheckpoint | None"
) -> Iterator[Engine]:
    """Open the engine, and hold the checkpoint's folder, which is removed if the block ends well."""
    with ExitStack() as stack:
        if checkpoint:
            stack.enter_context(checkpoint.held())
        engine = stack.enter_context(open_engine(job.options))
        display.seconds["start"] = process_age() if job.request.verbose else 0
        yield engine
        if checkpoint:
            checkpoint.remove()


def _slice_checkpoint(job: Job) -> "Checkpoint":
    from ...runtime.execute.checkpoint import Checkpoint

    assert job.options.checkpoint
    purpose: dict[str, object] | None = None  # what a resumed job must share, beside its graph and its inputs
    if job.request.is_program:
        outputs = list(job.program.compiled.program.outputs)
        purpose = {"program": job.program.compiled.spelled(outputs), "outputs": outputs}
        if job.graph.gradients:
            purpose |= {"wrt": [x.of for x in job.graph.gradients], "repeat": job.request.repeat}
    return Checkpoint(job.options.checkpoint, job.graph, job.sources, job.options.precision, purpose)


def _announce(plan: GraphPlan, engine: Engine, verbose: bool) -> None:
    """Warn of a fallback device or of a long job, and with `verbose` show the device and the plan."""
    if engine.warning:
        note(engine.warning)
    if plan.slices > len(plan.parts):
        from ...runtime.executor import long_job_warning

        if warning := long_job_warning(plan, engine):
            note(warning)
    if verbose:
        note(f"device: {engine}")
        note(
            f"plan: {plural(len(plan.stages), 'stage')}, {plural(plan.slices, 'slice')}, "
            f"{show_bytes(plan.peak_bytes)} of tensors at most"
        )


def _like(plan: GraphPlan, options: Options) -> Options:
    """Return the options for the same job in another dtype, which keep its plan's limit and path."""
    is_one_einsum = len(plan.parts) == 1 and len(plan.graph.outputs) == 1 and not plan.fusions
    path = plan.only.path if is_one_einsum else options.path
    return options._replace(saved_plan=None, memory_limit=plan.memory_limit, path=path)


def nameless(graph: Graph) -> Graph:
    """Return an equation's graph without the files' names, so that jobs of equal shapes share a plan."""
    node, *others = graph.nodes
    node = node._replace(op=node.op.replace(operands=tuple(x._replace(name="") for x in node.op.operands)))
    inputs = tuple((name, x._replace(name="")) for name, x in graph.inputs)
    return graph._replace(inputs=inputs, nodes=(node, *others))
