"""The published runs that are nearest to a report's, counted as it is counted."""

import csv
from collections import Counter
from dataclasses import replace
from functools import cache
from math import inf, log2
from pathlib import Path

from flopsight.analysis.verdict import LONGEST_BAND_SEQUENCE
from flopsight.core.dtypes import BITS
from flopsight.core.finding import by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import utilization
from flopsight.core.quantities import percent, plural
from flopsight.core.workload import Workload
from flopsight.counting.count import count_model
from flopsight.counting.families import read_model
from flopsight.counting.load_config import built_in_configs
from flopsight.counting.shapes import from_shapes
from flopsight.reports.report import Peer, Report, Verdict, VerdictStatus

Row = dict[str, str]

DATA = Path(__file__).with_name("published.csv")
# Devices with one chip and one peak.
_SAME_CHIP = (
    {"h100-sxm", "h100-sxm-94", "h800-sxm"},
    {"a100-sxm-40", "a100-sxm-64", "a100-sxm-80", "a800-sxm-40", "a800-sxm-80"},
)
# A peer is within these factors of the run's active parameters and of its context.
_SIZE_FACTOR = 4
_CONTEXT_FACTOR = 2
# A twin is a peer that is within this factor of both.
_TWIN_FACTOR = 1.25
_USUAL_CONTEXT = 4096
_MOST_PEERS = 6
_MOST_OF_ONE_STUDY = 2
_MARGIN = 0.05
_SHAPE_COLUMNS = "layers hidden heads kv_heads head_dim ffn vocab gated tied positions".split()
_ADVICE = {
    "below-peers": (
        Code.BELOW_PEERS,
        "Published runs are heavily tuned. `flopsight run --profile 3` shows where yours loses "
        "time.",
    ),
    "above-peers": (
        Code.ABOVE_PEERS,
        "Check that the step time includes the data loader and the optimizer, and that padding is "
        "not counted as tokens.",
    ),
}


def attach_peers(report: Report) -> Report:
    """The report with its peers. They give the verdict on an MoE or a long context too."""
    active_params = report.active_params
    is_partly_frozen = (report.trainable_params or inf) < 0.99 * (report.params or 0)
    is_full_training = report.phase == "train" and not is_partly_frozen
    if not (report.mfu and active_params and is_full_training) or report.device in (None, "cpu"):
        return report
    devices = next((chip for chip in _SAME_CHIP if report.device in chip), {report.device})
    near = [row for row in published(frozenset(devices)) if _distance(row, report) is not None]
    bits = BITS[(report.dtype or "bf16").partition("+")[0]]
    comparable = [row for row in near if BITS.get(row["dtype"], 16) == bits]
    peers = _nearest(comparable, report)
    peer_verdict = _peer_verdict(report, peers, near)
    report = replace(report, peers=peers, peer_verdict=peer_verdict)

    if report.verdict.status == "below-band" and _is_as_fast_as_published(report, comparable):
        return _without_below_band_advice(report)
    is_moe = active_params < (report.params or inf)
    is_long_context = (report.seq_len or 0) > LONGEST_BAND_SEQUENCE
    if report.verdict.status != "not-judged" or not (is_moe or is_long_context):
        return report
    if peer_verdict.status == "not-judged":
        return report
    verdict, findings = peer_verdict, list(report.findings)
    if verdict.status in _ADVICE:
        code, action = _ADVICE[verdict.status]
        findings.append(code.warning(peer_verdict.message, action))
        verdict = replace(verdict, finding_code=code)
    return replace(report, verdict=verdict, findings=by_severity(findings))


def _is_as_fast_as_published(report: Report, rows: list[Row]) -> bool:
    """Whether the run keeps up with a published one of its size and context, and with most peers.

    A band spans all sizes and contexts, so some published runs lie below it too.
    """
    twins = _nearest([row for row in rows if _is_twin(row, report)], report)
    if not (twins and report.peers and report.mfu):
        return False
    middle = len(report.peers) // 2
    median_mfu = (report.peers[middle].mfu + report.peers[-middle - 1].mfu) / 2
    return report.mfu >= (1 - _MARGIN) * max(median_mfu, twins[-1].mfu)


def _is_twin(row: Row, report: Report) -> bool:
    size = float(row["active_params"]) / (report.active_params or 1)
    context = int(row["seq_len"]) / (report.seq_len or _USUAL_CONTEXT)
    return all(1 / _TWIN_FACTOR <= ratio <= _TWIN_FACTOR for ratio in (size, context))


def _without_below_band_advice(report: Report) -> Report:
    message = f"{report.verdict.message} Yet it is about as fast as similar published runs."
    findings = [finding for finding in report.findings if finding.code != Code.BELOW_BAND]
    verdict = replace(report.verdict, message=message, finding_code=None)
    return replace(report, verdict=verdict, band_verdict=verdict, findings=by_severity(findings))


@cache
def published(devices: frozenset[str | None]) -> tuple[Row, ...]:
    """The runs on these devices that are evidence: they reproduce, and can be counted again."""
    header, *lines = DATA.read_text(encoding="utf-8").splitlines()
    # Parsing only the lines that are wanted keeps `calc` fast.
    marks = [f",{device},usable," for device in devices]
    return tuple(
        csv.DictReader([header, *(line for mark in marks for line in lines if mark in line)])
    )


def _distance(row: Row, report: Report) -> float | None:
    """How unlike the report a published run is, in doublings. None if it is no peer."""
    row_active, report_active = float(row["active_params"]), report.active_params or 1
    if (row_active < float(row["params"])) != (report_active < (report.params or inf)):
        return None  # One is an MoE, and the other is dense.
    size = abs(log2(row_active / report_active))
    context = abs(log2(int(row["seq_len"]) / (report.seq_len or _USUAL_CONTEXT)))
    if size > log2(_SIZE_FACTOR) or context > log2(_CONTEXT_FACTOR):
        return None
    scale = abs(log2(int(row["devices"]) / report.num_devices)) if report.num_devices else 0
    device = 0 if row["device"] == report.device else 1
    return size + context + scale / 8 + device / 8


def _nearest(rows: list[Row], report: Report) -> tuple[Peer, ...]:
    """The nearest runs, the highest MFU first.

    A study's sweep of layouts counts as one run, its best. A study's model takes few places.
    """

    def study(row: Row) -> tuple[str, ...]:
        return row["id"].rpartition("-")[0], row["model"], row["seq_len"]

    rows = sorted(rows, key=lambda row: float(row["tokens_per_s"]))
    best = {(study(row), row["device"], row["devices"]): row for row in rows}
    peers: list[Peer] = []
    places = Counter[tuple[str, ...]]()
    for row in sorted(best.values(), key=lambda row: (_distance(row, report), row["id"])):
        if len(peers) < _MOST_PEERS and places[study(row)] < _MOST_OF_ONE_STUDY:
            token_flops = flops_per_token(row, report.convention or "")
            token_device_s = int(row["devices"]) / float(row["tokens_per_s"])
            if mfu := utilization(token_flops, token_device_s, report.peak_flops_per_s):
                places[study(row)] += 1
                peers.append(_peer(row, mfu))
    return tuple(sorted(peers, key=lambda peer: -peer.mfu))


def flops_per_token(row: Row, convention: str) -> float | None:
    """The run's model FLOPs for a token, if the convention has a rule for its model."""
    ledger = _ledger(row["built_in"], bool(row["mtp"]), tuple(row[key] for key in _SHAPE_COLUMNS))
    length = int(row["seq_len"])
    flops = ledger.flops(convention, Workload(spans={Span(length): 1}).counts(ledger.measures()))
    return flops and flops / length


@cache
def _ledger(name: str, mtp: bool, shape: tuple[str, ...]) -> Ledger:
    if name:
        model = read_model(built_in_configs()[name], name)
        assert model
    else:
        depth, hidden, heads, kv_heads, head_dim, ffn, vocab, gated, tied, positions = map(
            int, shape
        )
        model = from_shapes(
            depth=depth,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            ffn=ffn,
            vocab=vocab,
            gated=bool(gated),
            tied=bool(tied),
            positions=positions,
        )
    return count_model(model, Workload(mtp=mtp))


def _peer(row: Row, mfu: float) -> Peer:
    return Peer(
        id=row["id"],
        model=row["model"],
        device=row["device"],
        num_devices=int(row["devices"]),
        dtype=row["dtype"],
        seq_len=int(row["seq_len"]),
        tokens_per_s=float(row["tokens_per_s"]),
        mfu=mfu,
        unverified=row["unverified"] or None,
        source=row["source"],
    )


def _peer_verdict(report: Report, peers: tuple[Peer, ...], near: list[Row]) -> Verdict:
    """Where the MFU lies among the `peers`. `near` are the similar runs in any precision."""
    assert report.mfu
    if not peers:
        message = (
            "No published run is comparable: none on this chip at this precision is within "
            f"{_SIZE_FACTOR}x of this model size and {_CONTEXT_FACTOR}x of this context length."
        )
        if dtypes := sorted({row["dtype"] for row in near} - {report.dtype, "16-bit"}):
            message += f" There are some in {' and '.join(dtypes)}."
        return Verdict(status="not-judged", message=message)
    low, high = peers[-1].mfu, peers[0].mfu
    status: VerdictStatus
    if report.mfu < (1 - _MARGIN) * low:
        relation, status = "below", "below-peers"
    elif report.mfu > (1 + _MARGIN) * high:
        relation, status = "above", "above-peers"
    else:
        relation, status = "in line with", "within-peers"
    message = f"{percent(report.mfu)} is {relation} the {percent(low)}"
    if len(peers) > 1:
        message += f" to {percent(high)} of the nearest {plural(len(peers), 'published run')}"
    else:
        message += " of the nearest published run"
    higher = sum(peer.mfu > report.mfu for peer in peers)
    if 0 < higher < len(peers):
        message += f"; {higher} of them {'is' if higher == 1 else 'are'} higher"
    message += "."
    if any(peer.unverified for peer in peers):
        message += " Those marked * have an unverified input."
    return Verdict(status=status, message=message, convention=report.convention, band=(low, high))
