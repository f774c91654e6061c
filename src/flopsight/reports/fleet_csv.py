"""A fleet's jobs as CSV, for `fleet --csv`."""

import csv
import sys
from dataclasses import astuple, fields

from flopsight.core.finding_codes import Code
from flopsight.reports.results.fleet import Fleet, FleetJob

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_csv(fleet: Fleet) -> None:
    """Print a row for each job. Findings that the data are incomplete go to standard error."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(field.name for field in fields(FleetJob)), "partial"])
    writer.writerows([*map(_cell, astuple(job)), str(fleet.partial).lower()] for job in fleet.jobs)
    for finding in fleet.findings:
        if finding.code in (Code.PARTIAL_DATA, Code.NO_JOBS, Code.NO_OFU):
            print(f"flopsight: {finding.message} {finding.action}", file=sys.stderr)


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = "; ".join(value)
    # A spreadsheet would run a cell that begins like a formula.
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
