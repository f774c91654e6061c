"""Before and after, from any evidence or from saved reports."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flopsight.analysis import gates
from flopsight.analysis.compare import changes
from flopsight.analysis.compare.side import Side, side_of
from flopsight.api.report import of_evidence
from flopsight.api.subject import flag
from flopsight.core import quantities
from flopsight.core.comparison import Compared
from flopsight.core.errors import InputError
from flopsight.core.files import read_json
from flopsight.core.quantities import Quantity
from flopsight.core.result import Report
from flopsight.devices.catalogue import catalogue
from flopsight.models.frameworks import convention_name

Evidence = str | os.PathLike[str] | Report

_KEY = re.compile(rb'"(schema|active_params|mfu_by_convention)"\s*:')
_SNIFFED = 4096


def compare(
    before: Evidence,
    after: Evidence,
    *,
    max_regression: Quantity | None = None,
    convention: str | None = None,
    **options: Any,
) -> Compared:
    """What `flopsight compare` prints. Each side is a path, or a result of `report` or `calc`.

    `options` are those of `report`, for each side that is not a report yet. Bad input raises
    `InputError`.
    """
    most = None if max_regression is None else quantities.margin(max_regression, "--max-regression")
    asked = None if convention is None else convention_name(convention)
    sides = before, after
    if [str(each) for each in sides if not isinstance(each, Report)] == ["-", "-"]:
        raise InputError("only one side can be standard input. Give a path for the other.")
    saved = [_saved(each) for each in sides]
    stray = [name for name, value in options.items() if value and name != "devices_file"]
    if stray and all(saved):
        raise InputError(
            f"both sides are reports already, so {flag(stray[0])} changes nothing. Leave it out."
        )
    a, b = (
        found
        or side_of(
            of_evidence([each], lenient=True, convention=convention, **options).to_dict(), ""
        )
        for each, found in zip(sides, saved, strict=True)
    )
    first, second = (
        word if isinstance(each, Report) else str(each)
        for word, each in (("before", before), ("after", after))
    )
    compared = changes.compare(a, b, (first, second), asked, catalogue(options.get("devices_file")))
    return (
        compared if most is None else replace(compared, gate=gates.most_regression(compared, most))
    )


def _saved(given: Evidence) -> Side | None:
    if isinstance(given, Report):
        return side_of(given.to_dict(), "the report")
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a {type(given).__name__} cannot be compared. Give a path, or a report.")
    path = Path(given).expanduser()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        head = file.read(_SNIFFED)
        file.seek(max(0, path.stat().st_size - 2**20))
        last = file.read().strip().rpartition(b"\n")[2]
    # `run --json` ends the job's own output with its report.
    if last.startswith(b'{"mfu":') and b'"mfu_by_convention":' in last:
        with suppress(json.JSONDecodeError):
            return side_of(json.loads(last.decode(errors="replace")), str(path))
    is_report = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and _KEY.search(head)
    return side_of(read_json(path), str(path)) if is_report else None
