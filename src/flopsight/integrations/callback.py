"""What the callbacks of training frameworks have in common."""

import os
from inspect import signature
from typing import Any

from flopsight.core.errors import InputError
from flopsight.meter.auto.job import Job
from flopsight.meter.auto.plan import Plan
from flopsight.meter.meter import Meter
from flopsight.reports.report import Report

_LOGGED = ("mfu", "hfu", "sustained_mfu", "tokens_per_s")


class MeterCallback:
    """A callback that meters training. The framework says where steps end, and hooks find the rest.

    The arguments are those of `flopsight.Meter`. Give `model` only to count another description.
    """

    def __init__(self, out: str | os.PathLike[str] | None = None, **options: Any) -> None:
        signature(Meter).bind(**options)
        self._options = {"out": out, **options}
        self._job: Job | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A framework may pickle its callbacks for the processes that it starts."""
        return vars(self) | {"_job": None}

    def report(self) -> Report:
        """The report of the latest training in this process."""
        if self._job is None or self._job.meter is None:
            raise InputError(
                "this process has not trained yet. If the ranks are other processes, give the "
                "callback `out`, and use flopsight.report."
            )
        return self._job.meter.report()

    def _begin(self, resumed: bool) -> None:
        self._end()
        self._job = Job(Plan(options={"resume": resumed, **self._options}, told_of_steps=True))

    def _step(self) -> None:
        if self._job:
            self._job.step()

    def _figures(self) -> dict[str, float]:
        figures = self._job.figures() if self._job else {}
        return {name: figures[name] for name in _LOGGED if name in figures}

    def _end(self) -> None:
        if self._job:
            self._job.close()
