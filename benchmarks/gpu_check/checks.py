"""One comparison of a measured value with an expected one."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Check:
    """A skipped check has a `reason`, and keeps its `measured` value if there is one."""

    name: str
    status: Status
    measured: Any = None
    expected: Any = None
    reason: str | None = None

    def not_judged(self, reason: str) -> "Check":
        return replace(self, status="skipped", reason=reason)


def holds(name: str, condition: bool, measured: Any, expected: Any) -> Check:
    status: Status = "passed" if condition else "failed"
    return Check(name=name, status=status, measured=measured, expected=expected)


def equal(name: str, measured: Any, expected: Any) -> Check:
    return holds(name, measured == expected, measured, expected)


def between(name: str, measured: float | None, low: float, high: float) -> Check:
    is_inside = measured is not None and low <= measured <= high
    return holds(name, is_inside, measured, {"at_least": low, "at_most": high})


def close(name: str, measured: float | None, expected: float, tolerance: float) -> Check:
    """`tolerance` is a share of `expected`."""
    is_close = measured is not None and abs(measured - expected) <= tolerance * expected
    return holds(name, is_close, measured, {"value": expected, "tolerance": tolerance})


def skipped(name: str, reason: str) -> Check:
    return Check(name=name, status="skipped", reason=reason)
