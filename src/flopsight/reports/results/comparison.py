"""What `compare` returns. Field names are the JSON keys."""

from dataclasses import dataclass

from flopsight.reports.result import Gate, Result


@dataclass(frozen=True, kw_only=True)
class Check:
    """`status` is same, rescored, differs or unknown. `before` and `after` are words."""

    name: str
    status: str
    before: str | None
    after: str | None


@dataclass(frozen=True, kw_only=True)
class Change:
    """`change` is after over before, less 1. `interval` holds it with 95% confidence."""

    name: str
    before: float
    after: float
    change: float
    interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Move:
    """A part of the waterfall: its shares, and its seconds in one step where those are known."""

    name: str
    before: float
    after: float
    change: float
    before_step_s: float | None
    after_step_s: float | None


@dataclass(frozen=True, kw_only=True)
class Compared(Result):
    """`metric` leads, and is the first of `changes`. `outcome` is better, worse, noise or unknown.

    `comparable` says whether the two MFUs stand on one basis.
    """

    before: str
    after: str
    comparable: bool
    convention: str | None
    checks: tuple[Check, ...]
    metric: str | None
    change: float | None
    interval: tuple[float, float] | None
    outcome: str
    changes: tuple[Change, ...]
    waterfall: tuple[Move, ...]
    gate: Gate | None = None
