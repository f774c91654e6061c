"""Reading a table of metrics, such as an export from a tracker, as a log."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress
from pathlib import PurePath

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.errors import InputError
from flopsight.core.file_opening import COMPRESSED_SUFFIX
from flopsight.core.files import column_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.sources.logs import table_order
from flopsight.sources.logs.column_names import (
    ROLES,
    assign_roles,
    has_known_column,
    is_tracker_step,
)
from flopsight.sources.logs.intervals import SpeedColumns
from flopsight.sources.logs.log import TrainingLog
from flopsight.sources.logs.signs.objective import describe_metric_names
from flopsight.sources.logs.starts import StartSplitter
from flopsight.sources.logs.step_lines import Rows
from flopsight.sources.mfu_units import is_in_percent
from flopsight.sources.table_cells import CellParser, parse_floats
from flopsight.sources.table_chunks import TableChunk, TableLayout, read_chunks

_RUN_COLUMNS = ("run", "run_id", "run_uuid", "run_name")
_RANK_COLUMNS = ("rank", "global_rank")
_ROWS_FOR_DECIMAL_MARK = 200
# Jobs that number their rows themselves mostly log every so many steps, or a multiple of that.
_USUAL_INTERVAL = 5
_CHARACTERS_TO_JUDGE = 50_000
# A number, a date or a time. A log's `loss 4.0` and `dt: 50ms` are none.
_VALUE = re.compile(r"\W*\d|\w{3,9},? \w+,? \d|nan$|none$|null$|n/?a$", re.IGNORECASE)
CALC_HINT = (
    "To give its speed by hand, run `flopsight calc` with --model, --device and --num-devices, and "
    "--tokens-per-s, or --step-time and --tokens."
)


def is_table(text: str, layout: TableLayout) -> bool:
    """Whether the text is a table, and no log whose lines only happen to hold a separator."""
    if not layout.fills(text):
        return False
    if layout.header is None:
        return True
    known = [i for i, name in enumerate(layout.header.names) if has_known_column([name], {})]
    lines = text[:_CHARACTERS_TO_JUDGE].split("\n")
    rows = [line.split(layout.delimiter) for line in lines if layout.delimiter in line]
    cells = [row[i].strip() for row in rows for i in known if i < len(row) and row[i].strip()]
    values = sum(bool(_VALUE.match(cell)) for cell in cells)
    return values >= (len(cells) - len(known)) / 2


def read_table_log(
    blocks: Iterable[str],
    layout: TableLayout,
    given: Mapping[str, str],
    run: int | None,
    source: str,
) -> TrainingLog:
    """`given` has the columns that the user named, by their roles. `run` chooses one of several."""
    splitter = StartSplitter(source)
    run_filter = _RunFilter(run, source)
    parser = _RowParser(layout, given, source)
    damage: list[Finding] = []
    for chunk in map(run_filter.apply, read_chunks(blocks, layout, source, damage)):
        if chunk.lines:
            if splitter.columns is None:
                parser.assign_roles(chunk)
                splitter.has_copies = bool(_first_column(chunk, _RANK_COLUMNS))
            splitter.add(parser.parse(chunk))
    run_count = len(run_filter.names)
    if run and 1 < run_count < run:
        raise InputError(
            f"--run is {run}, but {source} holds only {run_count}. Give a lower number."
        )

    splitter.add_settings(describe_metric_names(parser.unused_columns()))
    log = splitter.finish("table")
    unused = parser.unused_columns()
    if not (log and splitter.columns):
        others = f" Its other columns are {', '.join(map(repr, unused[:12]))}." if unused else ""
        raise InputError(
            f"{source} has no rows with a step time, a rate, or steps with their times.{others} "
            f"Name one with --columns, as in step_time=NAME or tokens_per_s=NAME. {CALC_HINT}"
        )
    log = replace(log, unused=unused, chosen=run_count > 1, batch_may_grow=True)
    if "step" not in given and _step_may_count_calls(log, parser.roles):
        log = replace(log, step_may_count_calls=True)
        if _step_gives_work(splitter.columns):
            name = parser.roles["step"]
            raise InputError(
                f"{source} has no step column except {name!r}, which may count the calls to log() "
                "and not the steps of training. Export the job's own step too. If it does count "
                f"steps, give --columns 'step={name}'."
            )
    findings = (_columns_read(parser.roles, splitter.columns), *damage)
    return replace(log, findings=findings)


class _RunFilter:
    """Keeps the rows of the run with a `number`, counted from 1 in the order of `names`."""

    def __init__(self, number: int | None, source: str) -> None:
        self.names: dict[str, None] = {}
        self._number = number
        self._source = source

    def apply(self, chunk: TableChunk) -> TableChunk:
        cells = _first_column(chunk, _RUN_COLUMNS)
        self.names |= dict.fromkeys(filter(None, cells))
        names = list(self.names)
        if not names or (len(names) == 1 and (self._number or 1) == 1):
            return chunk
        if self._number is None:
            listed = ", ".join(f"{n} for {name[:40]!r}" for n, name in enumerate(names[:6], 1))
            raise InputError(f"{self._source} holds several runs. Give --run: {listed}.")
        wanted = names[self._number - 1] if self._number <= len(names) else None
        kept = [cell == wanted for cell in cells]
        columns = {name: list(compress(column, kept)) for name, column in chunk.columns.items()}
        return TableChunk(list(compress(chunk.lines, kept)), columns)


def _first_column(chunk: TableChunk, names: tuple[str, ...]) -> list[str]:
    return next((cells for name, cells in chunk.columns.items() if column_name(name) in names), [])


class _RowParser:
    """Turns a table's cells into step rows. `roles` has the name of the column for each role."""

    def __init__(self, layout: TableLayout, given: Mapping[str, str], source: str) -> None:
        self.roles: dict[str, str] = {}
        self._given = given
        self._source = source
        self._cells = CellParser(source, layout.delimiter)
        self._names: dict[str, None] = {}
        self._epoch_steps = table_order.EpochSteps()
        self._tokens_are_totals: bool | None = None

    def assign_roles(self, chunk: TableChunk) -> None:
        self._names |= dict.fromkeys(chunk.columns)
        given = _roles_from_file_name(self._names, self._source) | dict(self._given)
        self.roles = assign_roles(list(self._names), given, self._source)
        has_ranks = len(set(_first_column(chunk, _RANK_COLUMNS))) > 1
        if has_ranks and "tokens_per_s" in self.roles and "tokens_per_s" not in self._given:
            name = self.roles["tokens_per_s"]
            raise InputError(
                f"{self._source} has a row for each rank, so {name!r} may be the rate of one rank "
                f"or of all ranks. Give --columns 'device_tokens_per_s={name}', or "
                f"'tokens_per_s={name}'."
            )

    def unused_columns(self) -> tuple[str, ...]:
        unused = (name for name in self._names if name not in self.roles.values())
        return tuple(name for name in unused if not name.endswith(("__MIN", "__MAX")))

    def parse(self, chunk: TableChunk) -> Rows:
        self._cells.learn_decimal_mark(
            cell for column in chunk.columns.values() for cell in column[:_ROWS_FOR_DECIMAL_MARK]
        )
        rows = Rows()
        for role, name in self.roles.items():
            values = self._parse_column(role, name, chunk)
            if values is not None:
                rows[ROLES[role].column] = values
        epochs = _first_column(chunk, ("epoch",))
        if "step" in rows and epochs:
            rows["step"] = self._epoch_steps.renumber(rows["step"], parse_floats(epochs))
        rows = table_order.in_step_order(rows)
        if not _first_column(chunk, _RANK_COLUMNS):
            table_order.refuse_mixed_runs(rows, self._source)
        rows = table_order.one_row_for_each_step(rows)
        # People give this name to a step's tokens, and to their running total.
        if "tokens" in rows and "tokens" not in self._given:
            if self._tokens_are_totals is None:
                counts = rows["tokens"][rows["tokens"] > 0]
                self._tokens_are_totals = len(counts) > 2 and (np.diff(counts) > 0).mean() > 0.9
            if self._tokens_are_totals:
                rows["tokens_seen"] = rows.pop("tokens")
        return rows

    def _parse_column(self, role: str, name: str, chunk: TableChunk) -> Floats | None:
        cells = chunk.columns.get(name, [])
        if not any(cells):
            return None
        if role == "timestamp":
            return self._cells.timestamps(name, cells, chunk.lines)
        scale = ROLES[role].scale
        values = self._cells.numbers(name, cells, chunk.lines, unit_s=scale) * scale
        if role == "mfu" and is_in_percent(name, np.nanmax(values, initial=0), cells):
            values /= 100
        return values


def _roles_from_file_name(names: Iterable[str], source: str) -> dict[str, str]:
    """TensorBoard calls its one metric Value, and names the file after it."""
    tag = PurePath(re.sub(f"{COMPRESSED_SUFFIX}$", "", source)).stem.rpartition("tag-")[2]
    if re.search(r"vs.(samples|tokens)", tag):
        raise InputError(
            f"the steps of {source} are samples or tokens. Export the tag without `vs`."
        )
    value_column = next((name for name in names if column_name(name) == "value"), None)
    roles = assign_roles([tag], {}, source).keys() - {"step", "timestamp"}
    return dict.fromkeys(roles, value_column) if value_column else {}


def _step_gives_work(columns: SpeedColumns) -> bool:
    """Whether the work between two rows follows from their step numbers alone."""
    return columns.time in ("at", "clock") and not columns.has_running_total()


def _step_may_count_calls(log: TrainingLog, roles: Mapping[str, str]) -> bool:
    """The step of Weights & Biases counts the calls to `log`, unless the job gives its own."""
    is_tensorboard = column_name(roles.get("timestamp", "")) == "wall_time"
    steady = log.starts[-1].steady_total
    is_jobs_own = steady.steps % (_USUAL_INTERVAL * steady.lines) == 0
    return is_tracker_step(roles.get("step", "")) and not (is_tensorboard or is_jobs_own)


def _columns_read(roles: Mapping[str, str], columns: SpeedColumns) -> Finding:
    used = {role: name for role, name in roles.items() if ROLES[role].column in columns}
    message = f"The speed is from {', '.join(f'{r}={name[:60]}' for r, name in used.items())}."
    is_doubtful = _step_gives_work(columns) and is_tracker_step(used.get("step", ""))
    if is_doubtful:
        message += (
            " That step column is assumed to count training steps, though a tracker may count its "
            "own logging calls."
        )
    return Code.COLUMNS_READ.finding(
        severity="warning" if is_doubtful else "info",
        message=message,
        action="If a column means something else, name the right one with --columns.",
    )
