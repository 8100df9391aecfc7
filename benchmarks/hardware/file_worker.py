"""The file benchmark, a job at a time."""

import os
from multiprocessing.connection import Connection

from .. import files
from .parts import Setup
from .worker import answer_requests


def serve(channel: Connection, setup: Setup) -> None:
    os.environ["TMPDIR"] = setup.scratch  # or a job that is stopped would leave its gigabytes behind
    jobs = files.jobs_for("cuda", setup.missing, 1 if setup.small else files.RUNS, setup.small)
    answer_requests(channel, jobs, lambda request: {"commands": files.run(jobs[request.name])})
