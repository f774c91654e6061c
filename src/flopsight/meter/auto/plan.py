"""`Plan`: what a launcher or a callback asks of a job's meter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to meter a job. `options` are the meter's.

    With `told_of_steps`, a framework calls `Job.step`.
    """

    options: dict[str, Any] = field(default_factory=dict)
    began: float = field(default_factory=perf_counter)
    accumulation: int | None = None
    tokens: int | None = None
    profile: int = 0
    told_of_steps: bool = False
    on_open: Callable[[Path], None] | None = None
