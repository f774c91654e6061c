"""The file of results, and their summary for the terminal. Field names are the JSON keys."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.checks import Check, Status
from gpu_check.machine import Card
from gpu_check.redaction import redact

_TAIL_LINES, _LONGEST_LINE = 150, 400
# The values that can quote a job or the system. The rest are numbers, or the check's own words.
_FREE_TEXT = {"reason", "stderr_tail", "message", "action", "gaps", "measured", "nvml_refusal"}


@dataclass(kw_only=True)
class CaseResult:
    """`reason` says why the case was skipped, or why it stopped before its last check."""

    name: str
    status: Status
    reason: str | None = None
    duration_s: float = 0.0
    checks: list[Check] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    stderr_tail: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Results:
    """`status` stays `unfinished` if the check is stopped. `reason` says why it could not run."""

    format: str = "flopsight-gpu-check"
    version: int = 1
    status: str = "unfinished"
    reason: str | None = None
    stderr_tail: list[str] = field(default_factory=list)
    started: str
    duration_s: float = 0.0
    device: str
    host: dict[str, Any]
    software: dict[str, str | None] = field(default_factory=dict)
    card: Card | None = None
    cases: list[CaseResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(_publishable(asdict(self)), indent=1) + "\n")


def tail(stderr: str) -> list[str]:
    """The last lines. They are redacted before they are cut, so that no half of a secret stays."""
    lines = redact(stderr).splitlines()[-_TAIL_LINES:]
    return [line[:_LONGEST_LINE] for line in lines]


def _publishable(value: Any, is_free_text: bool = False) -> Any:
    """Strict JSON, with no names of people or machines."""
    if isinstance(value, dict):
        return {key: _publishable(item, key in _FREE_TEXT) for key, item in value.items()}
    if isinstance(value, list):
        return [_publishable(item, is_free_text) for item in value]
    if isinstance(value, str) and is_free_text:
        return redact(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def case_summary(case: CaseResult) -> str:
    """A line for the case, and one for each check that did not pass."""
    lines = [f"{case.status:8} {case.name:21} {case.duration_s:4.0f} s  {case.reason or ''}"]
    for check in case.checks:
        if check.status != "passed":
            parts = [f"    {check.name} {check.status}."]
            if check.measured is not None or check.status == "failed":
                parts.append(f"Measured {check.measured}, expected {check.expected}.")
            lines.append(" ".join([*parts, check.reason or ""]))
    return "\n".join(line.rstrip() for line in lines)


def overall_summary(results: Results) -> str:
    counts = Counter(case.status for case in results.cases)
    where = "the CPU, with an H100's peak and fake CUDA graphs, which proves nothing of a GPU"
    if results.card:
        where = results.card.name
    return (
        f"{counts['passed']} passed, {counts['failed']} failed and {counts['skipped']} skipped, "
        f"in {results.duration_s:.0f} s on {where}."
    )
