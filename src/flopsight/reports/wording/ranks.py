"""The section of a report that sets a job's ranks side by side."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from flopsight.core.quantities import duration
from flopsight.reports.charts import Axis, Bar, BarChart, Chart, StackedChart
from flopsight.reports.document import Priority, Section, Table
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Breakdown

TITLE = "Ranks side by side"
_MAX_RANKS_IN_TABLE = 8
_MAX_RANKS_AS_BARS = 16
_MAX_RANKS_IN_CHART = 2048
_MAX_CALLOUTS = 4
_DESCRIPTION = "How late each rank is"


class _RankRow(NamedTuple):
    """A rank's wait for the others, and all the times that its row of the table has."""

    rank: int
    wait_s: float
    times_s: tuple[float, ...]


def section(report: Report, breakdown: Breakdown) -> Section:
    """From a meter's record if there is one, or else from traces."""
    steps_in_row: float | None = 1
    if report.recorded and (steps := report.recorded.rank_steps):
        window, header = "a steady step", ["its own work", "waiting for data", "waiting for others"]
        rows = [_RankRow(s.rank, s.wait_s, (s.work_s, s.data_s, s.wait_s)) for s in steps]
    else:
        window, header = "the traced time", ["window", "compute", "idle", "exposed comm"]
        header.append("of that, waiting")
        steps_in_row = breakdown.profiled_steps
        rows = [
            _RankRow(
                r.rank, r.wait_s, (r.window_s, r.compute_s, r.idle_s, r.exposed_comm_s, r.wait_s)
            )
            for r in breakdown.ranks
        ]
    if len(rows) < 2:
        return Section()

    slow_ranks = [straggler.rank for straggler in breakdown.stragglers]
    chart, note = None, f"The table's times are of {window}."
    if any(row.wait_s for row in rows):
        usual_wait_s = median_high(row.wait_s for row in rows)
        late_s = {row.rank: (usual_wait_s - row.wait_s) / (steps_in_row or 1) for row in rows}
        late_s |= {straggler.rank: straggler.delay_s for straggler in breakdown.stragglers}
        chart = _lateness_chart(late_s, slow_ranks)
        note = (
            "Each bar is how much later than most ranks one comes to its collectives, in "
            f"{'a step' if steps_in_row else window}. The latest waits least. {note}"
        )
    table = _table(rows, header, slow_ranks)
    return Section(TITLE, [table], note, chart, priority=Priority.TABLE, if_left_out="ranks")


def _label(rank: int, slow_ranks: Collection[int]) -> str:
    return f"{rank} (slow)" if rank in slow_ranks else str(rank)


def _table(rows: Sequence[_RankRow], header: Sequence[str], slow_ranks: Sequence[int]) -> Table:
    title = "rank"
    if len(rows) > _MAX_RANKS_IN_TABLE:
        title = "ranks that wait least"
        rows = sorted(rows, key=lambda row: row.wait_s)[:_MAX_RANKS_IN_TABLE]
    cells = [[_label(row.rank, slow_ranks), *map(duration, row.times_s)] for row in rows]
    return Table([title, *header], cells)


def _lateness_chart(late_s: Mapping[int, float], slow_ranks: Sequence[int]) -> Chart:
    if len(late_s) <= _MAX_RANKS_AS_BARS:
        bars = []
        for rank, seconds in late_s.items():
            text = f"{duration(abs(seconds))} {'early' if seconds < 0 else 'late'}"
            bar = Bar(
                f"rank {_label(rank, slow_ranks)}", seconds, text if seconds else "-", "plain"
            )
            bars.append(bar._replace(colour="loss") if rank in slow_ranks else bar)
        return BarChart(_DESCRIPTION, bars)

    # With too many ranks, a group of neighbours is shown by its latest.
    ranks, group_size = list(late_s), len(late_s) // _MAX_RANKS_IN_CHART + 1
    groups = [ranks[start : start + group_size] for start in range(0, len(ranks), group_size)]
    ranks = [max(group, key=late_s.__getitem__) for group in groups]
    unit_s, unit = (1, "s") if max(late_s.values()) >= 1 else (1e-3, "ms")
    layers = {
        "other ranks": [0 if rank in slow_ranks else late_s[rank] / unit_s for rank in ranks],
        "slow ranks": [late_s[rank] / unit_s if rank in slow_ranks else 0 for rank in ranks],
    }
    callouts = {rank: f"rank {rank}" for rank in slow_ranks[:_MAX_CALLOUTS]}
    y_axis = Axis(f"late by, in {unit}")
    return StackedChart(_DESCRIPTION, ranks, layers, Axis("rank"), y_axis, callouts)
