"""The results file: what was measured, on what, and what is left to do."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triton_einsum.runtime.folders import write_text

from ..common import ROOT, Row
from .parts import PASSED, START, has_failed

FORMAT = 1
_SIMULATOR = "gpusim"  # how its GPUs' names start
_CODE = ("triton_einsum", "cli", "planner", "runtime", "triton_kernels", "benchmarks")
_TEST_PARTS = ("conformance", "tests")


def digest(files: Iterable[Path]) -> str:
    """Of their names and contents. Unlike a commit, it needs no git and it sees each uncommitted change."""
    whole = hashlib.sha256()
    for path in sorted(set(files)):
        whole.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return whole.hexdigest()[:12]


def code_digest() -> str:
    sources = [path for folder in _CODE for path in (ROOT / folder).rglob("*.py")]
    return digest(path.resolve() for path in (*sources, *ROOT.glob("benchmarks/suites/*.json")))


def tests_digest(folder: Path) -> str:
    """The GPU tests import from all the others."""
    return digest([*ROOT.glob("tests/**/*.py"), *ROOT.glob("tests/data/**/*.jsonl"), *folder.rglob("*.py")])


@dataclass
class Results:
    # All that a figure depends on: `gpu`, `cores`, `versions`, `code` and `small`. A file has one setting.
    setting: dict[str, Any]
    tests: str  # their digest, on which only their own outcomes depend
    commit: str | None
    missing: dict[str, str]  # the peers that did not load, and why
    # Each started part's units by name, with None for those that have not run.
    parts: dict[str, dict[str, Row | None]] = field(default_factory=dict)

    @property
    def not_real(self) -> str | None:
        """Why its figures say nothing of a GPU's speed."""
        reasons = []
        if self.setting["gpu"]["name"].startswith(_SIMULATOR):
            reasons.append("the GPU is simulated")
        if self.setting["small"]:
            reasons.append("the sizes are small")
        return " and ".join(reasons) or None

    def differences(self, other: "Results") -> list[str]:
        return [key for key in self.setting if self.setting[key] != other.setting[key]]

    def continue_from(self, earlier: "Results") -> None:
        """Take over what still holds of a run in the same setting."""
        self.parts = dict(earlier.parts)
        if self.tests == earlier.tests:
            self.commit = earlier.commit or self.commit
            return
        for part in _TEST_PARTS:
            self.parts.pop(part, None)

    def rows(self, part: str) -> dict[str, Row]:
        return {name: row for name, row in self.parts.get(part, {}).items() if row is not None}

    def passed(self, part: str) -> dict[str, Row]:
        return {name: row for name, row in self.rows(part).items() if row["outcome"] == PASSED}

    def units(self, part: str) -> list[str]:
        """Empty until a worker of the part has named them."""
        return [name for name in self.parts.get(part, {}) if name != START]

    def failures(self) -> Iterator[tuple[str, str, Row]]:
        for part in self.parts:
            yield from ((part, name, row) for name, row in self.rows(part).items() if has_failed(row))

    def save(self, path: Path) -> None:
        """Whole, with a line for each unit, so that it can be searched and compared."""
        facts = {"format": FORMAT, "not_real": self.not_real} | vars(self)
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items() if key != "parts"]
        parts = []
        for part, rows in self.parts.items():
            units = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
            parts.append(f" {json.dumps(part)}: {{\n{units}\n }}")
        lines.append('"parts": {\n' + ",\n".join(parts) + "\n}")
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Raises ValueError for anything but a results file."""
        stored = json.loads(path.read_text())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"it is not a results file of format {FORMAT}")
        return cls(*(stored[key] for key in ("setting", "tests", "commit", "missing", "parts")))
