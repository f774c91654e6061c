"""A run in time, and rank by rank. Field names are the JSON keys."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pace:
    """The steps up to `step`, without their pauses. Times are from the run's start."""

    step: int | None
    end_s: float | None
    mfu: float


@dataclass(frozen=True, kw_only=True)
class Pause:
    """`seconds` of `name`, which lie shortly before `step` and `end_s`."""

    name: str
    step: int | None
    end_s: float | None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RankStep:
    """One rank's mean steady step: its own work, its wait for data, and its wait for others."""

    rank: int
    work_s: float
    data_s: float
    wait_s: float
