"""Putting a table's rows in the order of one run's steps, or refusing a mix of several runs."""

import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.core.errors import InputError
from flopsight.sources.logs.step_lines import Rows, row_count, select_rows

_ORDER_COLUMNS = ("step", "at", "clock")
_SPEED_COLUMNS = ("step_s", "tokens_per_s", "device_tokens_per_s", "sequences_per_s")
# If fewer rows go backwards, they are restarts, and are left in their order.
_UNSORTED_SHARE = 0.2
# Rows of one step whose speeds differ by more are of several runs, and not of a run's ranks.
_SAME_RUN_TOLERANCE = 0.05
# Speeds that jump by more at nearly every row, and back at the next, are those of two runs.
_ALTERNATION, _MOSTLY, _FEWEST_ROWS = 0.25, 0.9, 10
# Steps that go back more often than both of these are no restarts of one run.
_MOST_RESTARTS, _MOST_RESTART_SHARE = 8, 0.1


class EpochSteps:
    """Numbers the steps through all epochs, where they begin again with each."""

    def __init__(self) -> None:
        self._last_step = self._last_epoch = np.nan
        self._earlier_steps = 0.0

    def renumber(self, steps: Floats, epochs: Floats) -> Floats:
        """`epochs` count whole epochs. Under a fractional one, a step that falls is a restart."""
        before = np.append(self._last_step, steps[:-1])
        begins_epoch = (steps < before) & (np.diff(epochs, prepend=self._last_epoch) == 1)
        # Steps that count from 0 end one short of their number.
        epoch_steps = np.where(begins_epoch, before + (steps == 0), 0)
        earlier_steps = self._earlier_steps + np.cumsum(epoch_steps)
        self._last_step, self._last_epoch = steps[-1], epochs[-1]
        self._earlier_steps = earlier_steps[-1]
        return np.asarray(steps + earlier_steps)


def in_step_order(rows: Rows) -> Rows:
    """The rows, oldest first."""
    key = next((name for name in _ORDER_COLUMNS if name in rows), None)
    if key is None:
        return rows
    rows = select_rows(rows, np.isfinite(rows[key]))
    if row_count(rows) < 2:
        return rows
    metrics = [column for name, column in rows.items() if name not in _ORDER_COLUMNS]
    has_row_per_metric = len(metrics) > 1 and (np.isfinite(metrics).sum(0) <= 1).all()
    if "at" in rows and _is_unsorted(rows["at"]) and not has_row_per_metric:
        rows = select_rows(rows, np.lexsort((rows[key], rows["at"])))
    elif has_row_per_metric or _is_unsorted(rows[key]):
        rows = select_rows(rows, np.argsort(rows[key], kind="stable"))
    return rows


def refuse_mixed_runs(rows: Rows, source: str) -> None:
    if sign := _sign_of_mixed_runs(rows):
        raise InputError(
            f"{source} has {sign}, so it mixes several runs. Add a column called `run` that names "
            "each row's run, or export one run."
        )


def _sign_of_mixed_runs(rows: Rows) -> str | None:
    steps_back = np.count_nonzero(np.diff(rows.get("step", [])) < 0)
    if steps_back >= max(_MOST_RESTARTS, _MOST_RESTART_SHARE * row_count(rows)):
        return "steps that go back and forth in time"
    name = next((name for name in _SPEED_COLUMNS if name in rows), None)
    if name is None:
        return None
    has_speed = rows[name] > 0
    speeds = rows[name][has_speed]
    jumps = abs(np.diff(speeds)) / speeds[1:]
    if "step" in rows:
        steps = rows["step"][has_speed]
        conflicts = np.flatnonzero((np.diff(steps) == 0) & (jumps > _SAME_RUN_TOLERANCE))
        if len(np.unique(steps[conflicts])) > max(1, len(np.unique(steps)) / 2):
            one, other = speeds[conflicts[0] : conflicts[0] + 2]
            return f"several speeds for a step, such as {one:g} and {other:g}"
    # One run's steps may be long and short by turns, but its rate does not follow them.
    if name != "step_s" and len(speeds) >= _FEWEST_ROWS:
        returns = abs(speeds[2:] - speeds[:-2]) / speeds[2:] < _SAME_RUN_TOLERANCE
        if (returns & (jumps[1:] > _ALTERNATION)).mean() > _MOSTLY:
            return f"rates of about {speeds[0]:g} and {speeds[1]:g} in alternation"
    return None


def one_row_for_each_step(rows: Rows) -> Rows:
    """Joins the rows of a step whose metrics were logged one by one."""
    if "step" not in rows or row_count(rows) < 2:
        return rows
    firsts = np.flatnonzero(np.diff(rows["step"], prepend=np.nan) != 0)
    return {name: _first_of_each_group(column, firsts) for name, column in rows.items()}


def _is_unsorted(column: Floats) -> bool:
    return bool((np.diff(column) < 0).mean() > _UNSORTED_SHARE)


def _first_of_each_group(column: Floats, firsts: Ints) -> Floats:
    """The first value that is not NaN in each group of rows, which begin at `firsts`."""
    indices = np.where(np.isnan(column), len(column), np.arange(len(column)))
    values: Floats = np.append(column, np.nan)[np.minimum.reduceat(indices, firsts)]
    return values
