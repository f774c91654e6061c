"""What `compare` returns. Field names are the JSON keys."""

from dataclasses import dataclass
from typing import Literal

from flopsight.reports.result import Result
from flopsight.reports.results.gate import Gate

CheckStatus = Literal["same", "rescored", "differs", "unknown"]


@dataclass(frozen=True, kw_only=True)
class BasisCheck:
    """Whether the two sides agree on one thing, such as the model or the precision.

    `before` and `after` are text for display.
    """

    name: str
    status: CheckStatus
    before: str | None
    after: str | None


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """The change in one metric: `after` over `before`, less 1, with its 95% confidence interval.

    It is not `judged` if it means something else on each side, as a larger step's time does.
    """

    name: str
    before: float
    after: float
    change: float
    interval: tuple[float, float] | None
    judged: bool = True


@dataclass(frozen=True, kw_only=True)
class WaterfallChange:
    """The change in one part of the waterfall: its shares of the window, and its seconds.

    A part inside the steps has a `slowdown`: what it adds to the time of the same work, as a share
    of that time before. The slowdowns add up to the change in the leading figure's time. It is
    `measured` unless either side has modelled it.
    """

    name: str
    before: float
    after: float
    change: float
    before_step_s: float | None
    after_step_s: float | None
    before_s: float
    after_s: float
    slowdown: float | None
    measured: bool


@dataclass(frozen=True, kw_only=True)
class TimeChange:
    """The change in the time of one operator or kernel. A side that lacks it has 0."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    before_calls: float
    after_calls: float
    before_s: float
    after_s: float
    change_s: float


@dataclass(frozen=True, kw_only=True)
class ComparisonResult(Result):
    """A comparison of two runs or two benchmarks.

    `metric` names the main one of `changes`, which comes first. `outcome` is better, worse, noise
    or unknown. `comparable` says whether the two MFUs have the same basis. The times of
    `operators` and `kernels` are for each step, or with `per_step` false, for each whole window.
    """

    before: str
    after: str
    comparable: bool
    convention: str | None
    checks: tuple[BasisCheck, ...]
    metric: str | None
    change: float | None
    interval: tuple[float, float] | None
    outcome: str
    changes: tuple[MetricChange, ...]
    waterfall: tuple[WaterfallChange, ...]
    operators: tuple[TimeChange, ...] = ()
    kernels: tuple[TimeChange, ...] = ()
    per_step: bool = False
    gate: Gate | None = None
