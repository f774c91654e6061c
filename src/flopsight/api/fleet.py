"""`fleet`: the utilisation of every job of a cluster, from Prometheus."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

from dateutil import parser

from flopsight.analysis.counters.readings import DeviceLookup
from flopsight.api.options.declaration import Option, with_options
from flopsight.api.options.shared import DEVICE, DevicesFile, File, Number, RatedClock
from flopsight.core import quantities
from flopsight.core.counters import OWN_METRIC
from flopsight.core.errors import InputError
from flopsight.core.files import read_text
from flopsight.core.quantities import Quantity, optional
from flopsight.fleets.cluster import FleetQuery, survey_cluster
from flopsight.fleets.prometheus import PrometheusServer
from flopsight.fleets.ranking import RankingTerms, rank_jobs
from flopsight.hardware.catalogue import catalogue, find
from flopsight.reports.progress import progress_bar
from flopsight.reports.results.fleet import Fleet
from flopsight.sources.counters import jobs

TOKEN = "FLOPSIGHT_PROMETHEUS_TOKEN"
AUTH = "FLOPSIGHT_PROMETHEUS_AUTH"
_LONGEST_RANGE_S = 400 * 86400
_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SECONDS_IN |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
# An amount and its unit, such as `1.5h` or `2 days`. A unit of three letters or more may be plural.
_DURATION_PART = r"(\d{1,9}(?:\.\d{1,9})?)\s*([a-z]+?)(?:(?<=[a-z]{3})s)?(?![a-z])\s*"


@with_options
def fleet(
    prometheus: Annotated[str, Option("URL", "the Prometheus server's address")],
    *,
    since: Annotated[
        Quantity | datetime,
        Option("WHEN", "the start of the time to report: 24h ago (default), 7d ago, or a date"),
    ] = "24h",
    until: Annotated[
        Quantity | datetime | None, Option("WHEN", "the end of the time to report (default: now)")
    ] = None,
    by: Annotated[
        str,
        Option(
            "job|slurm|pod|namespace|LABEL",
            "the label that groups GPUs into jobs (default: a Slurm job, or else a pod)",
        ),
    ] = "job",
    match: Annotated[
        str | Sequence[str] | Mapping[str, str] | None,
        Option("LABEL=VALUE", "take only the GPUs with these labels", takes="several"),
    ] = None,
    mfu_metric: Annotated[
        str, Option("NAME", "the metric in which jobs export their MFU (default: flopsight_mfu)")
    ] = OWN_METRIC,
    price: Annotated[Number, Option("X", "the price of one GPU-hour")] = None,
    target_mfu: Annotated[
        Number, Option("SHARE", "count GPU-hours as lost only below this MFU (default: 100%)")
    ] = None,
    device: Annotated[
        str | None,
        Option(
            "NAME", "the device to assume for GPUs whose own name is not in the catalogue", DEVICE
        ),
    ] = None,
    rated_clock_mhz: RatedClock = None,
    devices_file: DevicesFile = None,
    token_file: Annotated[
        File, Option("FILE", "a file that holds a bearer token for Prometheus")
    ] = None,
    tenant: Annotated[
        str | None, Option("ID", "the tenant to send as X-Scope-OrgID, for Mimir")
    ] = None,
) -> Fleet:
    """Every job of a cluster, ranked by the GPU-hours that it loses.

    Bad input, or a server that gives no answer at all, raises `InputError`.
    """
    end = time.time() if until is None else _parse_time(until, time.time(), "--until")
    start = _parse_time(since, end, "--since")
    if not 1 <= end - start <= _LONGEST_RANGE_S:
        raise InputError("--since must lie before --until, by up to 400 days. Write it like 24h.")
    if not re.fullmatch(r"[a-zA-Z_:][\w:]*", mfu_metric, re.ASCII):
        raise InputError(f"--mfu-metric cannot be {mfu_metric[:40]!r}. Give a metric's name.")
    target = optional(quantities.ratio, target_mfu, "--target-mfu") or 1
    if target > 1:
        raise InputError(f"--target-mfu is {target:.0%}, and no device exceeds its peak. Lower it.")
    price_text = None if price is None else str(price).strip("$€£ ")
    hourly_price = optional(quantities.amount, price_text, "--price")
    known = catalogue(devices_file)
    parts = DeviceLookup(
        catalogue=known,
        usual=find(device, known) if device else None,
        rated_clock_hz=optional(quantities.megahertz, rated_clock_mhz, "--rated-clock-mhz"),
    )
    question = FleetQuery(
        start_ms=round(start * 1000),
        end_ms=round(end * 1000),
        by=jobs.check_grouping(by),
        mfu_metric=mfu_metric,
        match=_parse_labels(match or {}),
    )
    server = PrometheusServer(
        str(prometheus), _read_token(token_file), os.environ.get(AUTH), tenant
    )
    with closing(server), progress_bar("reading the fleet") as progress:
        try:
            cluster = survey_cluster(server, question, progress)
        except RecursionError:
            raise InputError(
                f"{server.shown} answered with JSON that is nested too deeply. Give the address "
                "of Prometheus itself."
            ) from None
    if not cluster.uses:
        errors = f" ({'; '.join(cluster.errors[:2])})" if cluster.errors else ""
        suspects = "--since and --match" if match else "--since"
        raise InputError(
            f"{server.shown} has no samples of dcgm-exporter or AMD's exporter in that "
            f"range{errors}. Check {suspects}, and that it scrapes one of those exporters."
        )
    terms = RankingTerms(
        prometheus=server.shown,
        start=start,
        end=end,
        by=question.by,
        target=target,
        price=hourly_price,
        metric=mfu_metric,
    )
    return rank_jobs(cluster, parts, terms)


def _parse_time(given: Quantity | datetime, before: float, what: str) -> float:
    """A Unix time, from a duration `before` another, a date, or a Unix time.

    A date is local unless it has a zone.
    """
    if isinstance(given, datetime):
        return given.timestamp()
    text = str(given).strip().lower()[:80]
    parts = re.findall(_DURATION_PART, text)
    if re.fullmatch(f"(?:{_DURATION_PART})+", text) and all(
        unit in _SECONDS_IN for _, unit in parts
    ):
        return before - sum(float(n) * _SECONDS_IN[unit] for n, unit in parts)
    if re.fullmatch(r"\d{10}(\.\d+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-", text):
            return float(parser.isoparse(text.upper()).timestamp())
    raise InputError(f"{what}: cannot read {text!r}. Write it like 24h, 7d or 2026-03-04T12:00Z.")


def _parse_labels(given: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        pairs = [word.partition("=") for word in ([given] if isinstance(given, str) else given)]
        if not all(sign for _, sign, _ in pairs):
            raise InputError("write --match like cluster=west.")
        given = {name: value for name, _, value in pairs}
        if len(given) < len(pairs):
            raise InputError(
                "--match names a label twice, but a GPU has only one value for it. Give it once."
            )
    return {
        jobs.check_label_name(name, "a label in --match"): value for name, value in given.items()
    }


def _read_token(path: File) -> str | None:
    """The bearer token of --token-file, or else of the environment."""
    if path is None:
        return os.environ.get(TOKEN, "").strip() or None
    try:
        return read_text(Path(path).expanduser()).strip()
    except InputError:
        # What was given may be the token itself, by mistake, so it is not quoted.
        raise InputError("cannot read --token-file as a text file. Check the path.") from None
