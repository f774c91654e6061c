"""The published runs that are nearest to a report's, counted as it is counted."""

import csv
from dataclasses import replace
from functools import cache
from math import log2
from pathlib import Path

from flopsight.analysis.verdict import LONGEST_SEQUENCE
from flopsight.core.dtypes import BITS
from flopsight.core.finding import by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import utilization
from flopsight.core.quantities import percent, plural
from flopsight.core.workload import Workload
from flopsight.counting.count import count
from flopsight.counting.families import read
from flopsight.counting.load_config import built_in
from flopsight.counting.shapes import from_shapes
from flopsight.reports.report import Peer, Report, Verdict

Row = dict[str, str]

DATA = Path(__file__).with_name("published.csv")
# Parts with one chip and one peak.
_SAME_CHIP = ({"h100-sxm", "h800-sxm"}, {"a100-sxm-40", "a100-sxm-80", "a800-sxm-80"})
_SIZE_FACTOR, _CONTEXT_FACTOR = 4, 2
_USUAL_CONTEXT = 4096
_MOST_PEERS, _MOST_ALIKE = 6, 2
_MARGIN = 0.05
_SHAPE = "layers hidden heads kv_heads head_dim ffn vocab gated tied positions".split()


def attach_peers(report: Report) -> Report:
    """For an MoE or a long context, which have no band, the peers also give the verdict."""
    size, trainable = report.active_params, report.trainable_params
    trains = report.phase == "train" and (trainable or 1e99) >= 0.99 * (report.params or 0)
    if not (report.mfu and size and trains and report.device not in (None, "cpu")):
        return report
    chips = next((each for each in _SAME_CHIP if report.device in each), {report.device})
    rows = [row for row in published(frozenset(chips)) if _distance(row, report) is not None]
    bits = BITS[(report.dtype or "bf16").partition("+")[0]]
    peers = _nearest([row for row in rows if BITS.get(row["dtype"], 16) == bits], report)
    standing = _standing(report, peers, rows)
    report = replace(report, peers=peers, peer_verdict=standing)
    unbanded = size < (report.params or 1e99) or (report.seq_len or 0) > LONGEST_SEQUENCE
    if report.verdict.status != "not-judged" or not unbanded:
        return report
    verdict = replace(standing, message=f"{report.verdict.message} {standing.message}")
    findings = [*report.findings]
    for code, action in _ACTIONS.items():
        if code == standing.status:
            findings.append(code.warning(verdict.message, action))
    return replace(report, verdict=verdict, findings=by_severity(findings))


_ACTIONS = {
    Code.BELOW_PEERS: "Published runs are the best of their tuning. Profile to see where yours "
    "loses: `flopsight run --profile 3`.",
    Code.ABOVE_PEERS: "Check that the step time includes the data loader and the optimizer, and "
    "that padding is not counted as tokens.",
}


@cache
def published(devices: frozenset[str | None]) -> tuple[Row, ...]:
    """The runs on these devices that are evidence: they reproduce, and can be counted again."""
    header, *lines = DATA.read_text(encoding="utf-8").splitlines()
    marks = [f",{device},usable," for device in devices]
    return tuple(
        csv.DictReader([header, *(line for mark in marks for line in lines if mark in line)])
    )


def _distance(row: Row, report: Report) -> float | None:
    """In doublings, or None if the run is not near."""
    active = float(row["active_params"])
    own, whole = report.active_params or 1, report.params or float("inf")
    size = abs(log2(active / own))
    context = abs(log2(int(row["seq_len"]) / (report.seq_len or _USUAL_CONTEXT)))
    sparse = active < float(row["params"])
    if sparse != (own < whole) or size > log2(_SIZE_FACTOR) or context > log2(_CONTEXT_FACTOR):
        return None
    scale = abs(log2(int(row["devices"]) / report.num_devices)) if report.num_devices else 0
    return size + context + scale / 8 + (row["device"] != report.device) / 8


def _nearest(rows: list[Row], report: Report) -> tuple[Peer, ...]:
    """A study's sweep of layouts is one run, its best. A study's model takes two places at most."""

    def study(row: Row) -> tuple[str, ...]:
        return row["id"].rpartition("-")[0], row["model"], row["seq_len"]

    rows = sorted(rows, key=lambda row: float(row["tokens_per_s"]))
    best = {(study(row), row["device"], row["devices"]): row for row in rows}
    peers: list[Peer] = []
    taken: list[tuple[str, ...]] = []
    for row in sorted(best.values(), key=lambda row: (_distance(row, report), row["id"])):
        if len(peers) < _MOST_PEERS and taken.count(study(row)) < _MOST_ALIKE:
            token_flops = flops_per_token(row, report.convention or "")
            token_device_s = int(row["devices"]) / float(row["tokens_per_s"])
            if mfu := utilization(token_flops, token_device_s, report.peak_flops_per_s):
                taken.append(study(row))
                peers.append(_peer(row, mfu))
    return tuple(sorted(peers, key=lambda peer: -peer.mfu))


def flops_per_token(row: Row, convention: str) -> float | None:
    """The run's model FLOPs for a token, if the convention has a rule for its model."""
    ledger = _ledger(row["built_in"], bool(row["mtp"]), tuple(row[key] for key in _SHAPE))
    length = int(row["seq_len"])
    flops = ledger.flops(convention, Workload(spans={Span(length): 1}).counts(ledger.measures()))
    return flops and flops / length


@cache
def _ledger(name: str, mtp: bool, shape: tuple[str, ...]) -> Ledger:
    if name:
        model = read(built_in()[name], name)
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
    return count(model, Workload(mtp=mtp))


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


def _standing(report: Report, peers: tuple[Peer, ...], others: list[Row]) -> Verdict:
    assert report.mfu
    if not peers:
        message = (
            f"No published run is near: on this chip, at this precision, within {_SIZE_FACTOR}x of "
            f"this size and {_CONTEXT_FACTOR}x of this context."
        )
        if dtypes := sorted({row["dtype"] for row in others} - {report.dtype, "16-bit"}):
            message += f" There are some in {' and '.join(dtypes)}."
        return Verdict(status="not-judged", message=message)
    low, high = peers[-1].mfu, peers[0].mfu
    side = "within"
    if not (1 - _MARGIN) * low <= report.mfu <= (1 + _MARGIN) * high:
        side = "below" if report.mfu < low else "above"
    reach = f"{percent(low)} to {percent(high)}" if len(peers) > 1 else percent(low)
    ahead = sum(peer.mfu > report.mfu for peer in peers)
    doubted = sum(bool(peer.unverified) for peer in peers)
    message = (
        f"{percent(report.mfu)} by {report.convention} is "
        f"{'in line with' if side == 'within' else side} the {reach} of the nearest "
        + (plural(len(peers), "published run") if len(peers) > 1 else "published run")
        + f"; {ahead} of them {'is' if ahead == 1 else 'are'} higher" * (0 < ahead < len(peers))
        + ". Those marked * have an unverified input" * bool(doubted)
        + "."
    )
    return Verdict(
        status=f"{side}-peers", message=message, convention=report.convention, band=(low, high)
    )
