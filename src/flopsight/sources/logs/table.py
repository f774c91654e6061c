"""An export of metrics as a log."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, compress
from pathlib import PurePath

import numpy as np

from flopsight.core.errors import InputError
from flopsight.core.files import column_name
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.sources.logs import column_names
from flopsight.sources.logs.lines import Rows, length, taken
from flopsight.sources.logs.log import Facts, Log
from flopsight.sources.logs.speed import Basis
from flopsight.sources.logs.starts import Starts
from flopsight.sources.table_cells import Cells
from flopsight.sources.table_chunks import Chunk, Layout, chunks

_RUN = ("run", "run_id", "run_uuid", "run_name")
_RANK = ("rank", "global_rank")
_LEARNED_ROWS = 200
# No MFU is this high, so such a column is in percent.
_PERCENT = 1.5


def read_table(
    blocks: Iterable[str], layout: Layout, given: Mapping[str, str], run: int | None, source: str
) -> Log:
    starts, cells = Starts(source), Cells(source, layout.delimiter or ",")
    roles: dict[str, str] = {}
    seen: dict[str, None] = {}
    findings: list[Finding] = []
    runs: dict[str, None] = {}
    totals: bool | None = None
    for chunk in chunks(blocks, layout, source, findings):
        if not (chunk := _of_one_run(chunk, runs, run, source)).lines:
            continue
        if starts.basis is None:
            seen |= dict.fromkeys(chunk.columns)
            roles = column_names.assign(
                list(seen), _named_by_file(seen, source) | dict(given), source
            )
            _check_ranks(chunk, roles, given, source)
        cells.learn(chain.from_iterable(each[:_LEARNED_ROWS] for each in chunk.columns.values()))
        rows = _by_step(_rows(chunk, roles, cells))
        if "tokens" in rows and "tokens" not in given:
            # People give this name to a step's tokens, and to their running total.
            counts = rows["tokens"][rows["tokens"] > 0]
            totals = (
                len(counts) > 2 and bool((np.diff(counts) > 0).mean() > 0.9)
                if totals is None
                else totals
            )
            rows |= {"tokens_seen": rows.pop("tokens")} if totals else {}
        starts.add(rows)
    unused = tuple(
        n for n in seen if n not in roles.values() and not n.endswith(("__MIN", "__MAX"))
    )
    if run and 1 < len(runs) < run:
        raise InputError(f"--run is {run}, and {source} holds {len(runs)}. Give a lower one.")
    found = starts.finish(Facts())
    if not (found and (basis := starts.basis)):
        others = f" Its other columns are {', '.join(map(repr, unused[:12]))}." * bool(unused)
        raise InputError(
            f"{source} has no rows with a step time, a rate, or steps with their times.{others} "
            "Name one with --columns, as in step_time=NAME or tokens_per_s=NAME."
        )
    return Log(
        source=source,
        framework="table",
        rule=None,
        unit=basis.unit,
        timed=basis.timed,
        numbered=basis.numbered,
        per_step=basis.per_step,
        clocked=basis.clocked,
        starts=found,
        unused=unused,
        chosen=len(runs) > 1,
        findings=(_columns_read(roles, basis), *findings),
    )


def _of_one_run(chunk: Chunk, runs: dict[str, None], number: int | None, source: str) -> Chunk:
    name = next((name for name in chunk.columns if column_name(name) in _RUN), None)
    own = chunk.columns[name] if name else []
    runs |= dict.fromkeys(filter(None, own))
    if len(runs) < 2 and (not number or number == 1 or not runs):
        return chunk
    if number is None:
        listed = ", ".join(f"{n} for {each[:40]!r}" for n, each in enumerate(list(runs)[:6], 1))
        raise InputError(f"{source} holds several runs. Give --run: {listed}.")
    kept = [[each] == list(runs)[number - 1 : number] for each in own]
    columns = {name: list(compress(column, kept)) for name, column in chunk.columns.items()}
    return Chunk(list(compress(chunk.lines, kept)), columns)


def _check_ranks(
    chunk: Chunk, roles: Mapping[str, str], given: Mapping[str, str], source: str
) -> None:
    ranks = (column for name, column in chunk.columns.items() if column_name(name) in _RANK)
    if "tokens_per_s" in roles.keys() - given.keys() and len(set(next(ranks, ()))) > 1:
        name = roles["tokens_per_s"]
        raise InputError(
            f"{source} has a row for each rank, so {name!r} may be the rate of one or of all. Give "
            f"--columns 'device_tokens_per_s={name}', or 'tokens_per_s={name}'."
        )


def _columns_read(roles: Mapping[str, str], basis: Basis) -> Finding:
    used = {role: name for role, name in roles.items() if column_names.ROLES[role].column in basis}
    # A tracker's own step counts its calls. That matters where it alone gives a line's work.
    doubt = column_names.is_trackers(used.get("step", "")) and basis.time in ("at", "clock")
    doubt &= not str(basis.work).endswith("_seen")
    return Code.COLUMNS_READ.finding(
        severity="warning" if doubt else "info",
        message="The speed is from "
        f"{', '.join(f'{role}={name[:60]}' for role, name in used.items())}."
        + " That step is taken as one of training, though a tracker may count its own calls."
        * doubt,
        action="If a column means something else, name the right one with --columns.",
    )


def _named_by_file(seen: Iterable[str], source: str) -> dict[str, str]:
    """TensorBoard calls its one metric Value, and names the file after it."""
    tag = PurePath(source.removesuffix(".gz")).stem.rpartition("tag-")[2]
    if re.search(r"vs.(samples|tokens)", tag):
        raise InputError(
            f"the steps of {source} are samples or tokens. Export the tag without `vs`."
        )
    value = next((name for name in seen if column_name(name) == "value"), None)
    roles = column_names.assign([tag], {}, source).keys() - {"step", "timestamp"}
    return dict.fromkeys(roles, value) if value else {}


def _rows(chunk: Chunk, roles: Mapping[str, str], cells: Cells) -> Rows:
    rows = Rows()
    for role, name in roles.items():
        column, _, scale = column_names.ROLES[role]
        if not any(texts := chunk.columns.get(name, [])):
            continue
        if column == "at":
            values = cells.moments(name, texts, chunk.lines)
        else:
            values = cells.numbers(name, texts, chunk.lines, scale) * scale
        if values is None:
            continue
        if column == "mfu":
            marked = "%" in name or "percent" in name.lower() or any("%" in text for text in texts)
            values /= 100 if marked or np.nanmax(values, initial=0) > _PERCENT else 1
        rows[column] = values
    return rows


def _by_step(rows: Rows) -> Rows:
    """Oldest first, and one row for a step whose metrics were logged one by one."""
    key = next((name for name in ("step", "at", "clock") if name in rows), None)
    if key is None:
        return rows
    rows = taken(rows, np.isfinite(rows[key]))
    steps, speeds = rows[key], [c for n, c in rows.items() if n not in ("step", "at", "clock")]
    if length(rows) < 2:
        return rows
    one_each = len(speeds) > 1 and (np.isfinite(speeds).sum(0) <= 1).all()
    if "at" in rows and (np.diff(rows["at"]) < 0).mean() > 0.2 and not one_each:
        rows = taken(rows, np.lexsort((steps, rows["at"])))
    elif one_each or (np.diff(steps) < 0).mean() > 0.2:
        rows = taken(rows, np.argsort(steps, kind="stable"))
    if key != "step":
        return rows
    firsts = np.flatnonzero(np.diff(rows[key], prepend=np.nan) != 0)
    # Of a step's values, the first that is there.
    places = (np.where(np.isnan(c), len(c), np.arange(len(c))) for c in rows.values())
    return {
        name: np.append(column, np.nan)[np.minimum.reduceat(place, firsts)]
        for (name, column), place in zip(rows.items(), places, strict=True)
    }
