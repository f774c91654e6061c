"""Step lines as columns of numbers. What a line lacks is NaN.

| column | holds |
|---|---|
| `step` | The step's number |
| `at`, `clock`, `elapsed` | A timestamp; wall seconds since the start; the same of steps alone |
| `step_s` | Seconds for one step |
| `tokens`, `sequences`, `seq_len` | The size of one global step |
| `tokens_seen`, `sequences_seen` | Their running totals |
| `tokens_per_s`, `device_tokens_per_s`, `sequences_per_s` | Rates; with `mean_`, since the start |
| `tflops`, `mfu`, `loss_tokens` | The framework's own figures |
| `mark` | What was printed since the last step line: an index of `MARKS` |
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flopsight.core.arrays import Floats
from flopsight.core.finding import Finding
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.log import BETWEEN, CHECKPOINT, EVALUATION, Facts
from flopsight.sources.table_cells import each_of, numbers

Rows = dict[str, Floats]

MARKS = (BETWEEN, CHECKPOINT, EVALUATION)
NUMBER = r"(\d{1,20}(?:\.\d{0,20})?(?:[eE][+-]?\d{1,2})?)"
# Only the median of these is used, so in a dense block its first lines are enough.
_SAMPLED = ("tflops", "mfu", "seq_len", "loss_tokens")
_DENSE, _SAMPLE = 2000, 200


def grouped(texts: Sequence[str]) -> Floats:
    return numbers(" ".join(texts).replace(",", "").split(" "))


def dates(texts: Sequence[str]) -> Floats:
    """ISO dates as seconds since 1970."""
    texts = [text.replace(",", ".") for text in texts]
    try:
        moments = np.array(texts, "datetime64[us]")
    except ValueError:
        moments = np.array(each_of(np.datetime64, texts, "NaT"), "datetime64[us]")
    return np.asarray((moments - np.datetime64(0, "s")) / np.timedelta64(1, "s"), float)


class Field(NamedTuple):
    """`pattern` has one group. It is fastest if it begins with plain text."""

    column: str
    pattern: str
    scale: float = 1.0
    read: Callable[[Sequence[str]], Floats] = numbers


STAMP = Field("at", r"(20\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?)", read=dates)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A framework's step lines: those that hold `needle`, and all the columns that it `requires`.

    `starts`, `evaluates` and `saves` are printed when the job does that. The `companion` stands on
    a line of its own, after its step's. The first `warm_up` steps never count.
    """

    name: str
    rule: str | None = None
    needle: str
    fields: tuple[Field, ...]
    requires: tuple[str, ...]
    describe: Callable[[Header], Facts]
    starts: tuple[str, ...] = ()
    evaluates: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()
    companions: Mapping[str, Field] = field(default_factory=dict)
    warm_up: int = 1
    prepare: Callable[[str], str] = str
    derive: Callable[[Rows], Rows] = dict
    findings: tuple[Finding, ...] = ()


def columns(fields: Sequence[Field], lines: Sequence[str]) -> Rows:
    """Of two fields with one column, the second fills what the first lacks."""
    whole, rows = "\n".join(lines), Rows()
    sample = lines[:_SAMPLE] if len(lines) > _DENSE else lines
    ends = "\n".join((*sample, *lines[-1:]))
    for column, pattern, scale, read in fields:
        if column in rows and not np.isnan(rows[column]).any():
            continue
        compiled = re.compile(pattern, re.ASCII)
        if not compiled.search(ends):
            continue
        own = sample if column in _SAMPLED else lines
        if column in _SAMPLED or len(found := compiled.findall(whole)) != len(lines):
            found = [match[1] if match else "" for match in map(compiled.search, own)]
        values = np.full(len(lines), np.nan)
        values[: len(own)] = read(found) * scale
        rows[column] = np.where(np.isnan(old := rows.get(column, values)), values, old)
    return rows


def length(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def taken(rows: Rows, chosen: Any) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def joined(parts: Sequence[Rows]) -> Rows:
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: np.concatenate([p[name] if name in p else np.full(length(p), np.nan) for p in parts])
        for name in names
    }
