"""`einsum doctor` on each launcher."""

import json
import subprocess
from multiprocessing.connection import Connection

from .. import peers
from ..common import EINSUM, Row
from .parts import FAILED, SKIPPED, Request, Setup
from .worker import answer_requests


def _doctor(launcher: str) -> Row:
    command = [*EINSUM, "doctor", "--json", "--device", "cuda", "--launcher", launcher]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        reason = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        return {"outcome": FAILED, "reason": reason, "detail": done.stderr}
    report = json.loads(done.stdout)
    row = {"tests": report["tests"], "warnings": report["warnings"]}
    if done.returncode:
        wrong = ", ".join(f"{x['kernel']} in {x['dtype']}" for x in report["tests"] if not x["ok"])
        row |= {"outcome": FAILED, "reason": f"wrong: {wrong}" if wrong else "not ok", "detail": done.stdout}
    return row


def serve(channel: Connection, setup: Setup) -> None:
    def run(request: Request) -> Row:
        if request.name == "torch" and peers.TORCH in setup.missing:
            return {"outcome": SKIPPED, "reason": f"without {peers.TORCH}"}
        return _doctor(request.name)

    answer_requests(channel, ["driver", "torch"], run)
