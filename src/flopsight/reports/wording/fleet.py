"""A fleet as rows of plain words, and as CSV."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import astuple, fields
from datetime import datetime, timezone

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import clipped, duration, figures, percent, plural
from flopsight.reports.results.fleet import Fleet, FleetJob
from flopsight.reports.wording.breakdown import Table

MOST_JOBS, _MOST_FINDINGS = 20, 12
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def headline(fleet: Fleet) -> str:
    said = f"{figures(fleet.lost_gpu_hours)} of {figures(fleet.gpu_hours)} GPU-hours lost"
    said = said if fleet.jobs else "No jobs"
    said += f"   OFU {percent(fleet.ofu)}" if fleet.ofu is not None else ""
    return said + "   PARTIAL DATA" * fleet.partial


def facts(fleet: Fleet) -> Iterator[tuple[str, str]]:
    end = datetime.fromtimestamp(fleet.end, timezone.utc)
    span = f"{duration(fleet.end - fleet.start)} up to {end:%Y-%m-%d %H:%M} UTC"
    yield "range", f"{span}, {percent(fleet.coverage)} covered, from {fleet.prometheus}"
    free = f"{figures(fleet.unallocated_gpu_hours)} GPU-hours in none"
    yield "fleet", f"{plural(fleet.devices, 'GPU')}; {len(fleet.jobs):,} by {fleet.by}; {free}"
    below = f"{percent(fleet.target_mfu)} of " * (fleet.target_mfu < 1)
    yield "lost", f"GPU-hours × the share by which OFU falls short of {below}the peak"
    if fleet.cost and fleet.lost_cost is not None:
        yield (
            "cost",
            f"{fleet.lost_cost:,.2f} lost of {fleet.cost:,.2f}, at {fleet.price:g} an hour",
        )
    if len(fleet.jobs) > MOST_JOBS or len(fleet.findings) > _MOST_FINDINGS:
        yield "shown", "the worst; --json and --csv have all"


def jobs(fleet: Fleet, most: int = MOST_JOBS) -> Table:
    header = [fleet.by, "findings", "GPUs", "hours", "lost", "OFU", "MFU"]
    rows = []
    for job in fleet.jobs[:most]:
        shares = (percent(share) if share is not None else "-" for share in (job.ofu, job.mfu))
        hours = map(figures, (job.devices, job.gpu_hours, job.lost_gpu_hours))
        rows.append([clipped(job.name, 60), " ".join(job.codes), *hours, *shares])
        rows[-1] += [f"{job.lost_cost:,.0f}"] if job.lost_cost is not None else []
    return header + ["lost cost"] * bool(fleet.price), rows


def shown(fleet: Fleet) -> tuple[Finding, ...]:
    return fleet.findings[:_MOST_FINDINGS]


def print_csv(fleet: Fleet) -> None:
    """A spreadsheet would run a cell that begins like a formula. Doubts go to standard error."""

    def cell(value: object) -> object:
        text = "; ".join(value) if isinstance(value, tuple) else value
        return (
            f"'{text}" if isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA) else text
        )

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(each.name for each in fields(FleetJob)), "partial"])
    writer.writerows([*map(cell, astuple(job)), str(fleet.partial).lower()] for job in fleet.jobs)
    for finding in fleet.findings:
        if finding.code in (Code.PARTIAL_DATA, Code.NO_JOBS, Code.NO_OFU):
            print(f"flopsight: {finding.message} {finding.action}", file=sys.stderr)
