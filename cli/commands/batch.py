from typing import Any

import click

from ...runtime.devices.registry import wake
from .. import options
from ..errors import FAILED


@click.command("batch", short_help="Run many jobs from JSON Lines in one process.")
@click.argument("jobs", type=options.FILE)
@options.device_options
@options.precision_option
@options.search_options
@options.limit_option
def command(jobs: str, device: str, launcher: str, precision: str, **given: Any) -> int:
    """Run each line of JOBS, a JSON Lines file or - for standard input.

    A job is {"equation": ..., "inputs": [...], "output": ...}, and may also have id, words, dtype, conj,
    scale, add, add_scale and precision. Each gets one line on standard output, in order, as soon as it is
    done. A failed job does not stop the others, but makes the exit code 1.

    \b
    Example:
      echo '{"equation": "bij->b", "inputs": ["a.npy"], "output": "sums.npy"}' | einsum batch -
    """
    wake(device)

    from ..jobs.batch import Pipeline, open_jobs
    from ..jobs.run import announce_device

    with open_jobs(jobs) as lines:
        pipeline = Pipeline(announce_device(device, launcher), options.planning_from(given), precision)
        return 0 if pipeline.run(lines) else FAILED
