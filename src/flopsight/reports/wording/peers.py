"""The section of a report that sets the run among published runs."""

from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, plural, short
from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import (
    Facts,
    HtmlOnly,
    Paragraph,
    Section,
    SectionBlock,
    Table,
    TextOnly,
)
from flopsight.reports.report import Peer, Report

_TITLE = "Published peers"
_BAND, _PEERS = {Code.ABOVE_BAND, Code.BELOW_BAND}, {Code.ABOVE_PEERS, Code.BELOW_PEERS}


def section(report: Report) -> Section:
    """With the verdicts of the published bands and runs, unless a report has given them already."""
    codes = {finding.code for finding in report.findings}
    blocks: list[SectionBlock] = []
    for verdict, own_codes in ((report.band_verdict, _BAND), (report.peer_verdict, _PEERS)):
        if verdict and verdict.message != report.verdict.message and codes.isdisjoint(own_codes):
            paragraph = Paragraph(verdict.message)
            blocks.append(paragraph if verdict.band else TextOnly(paragraph))
    if not report.peers:
        return Section(_TITLE, blocks)
    sources = _sources(report)
    blocks += [TextOnly(_table(report)), TextOnly(sources)]
    if not report.mfu or report.verdict.status == "above-peak":
        return Section(_TITLE, blocks)
    # The chart does not show the runs' ids, so HTML does not label the sources with them.
    blocks.append(HtmlOnly(Facts([("source", source) for _, source in sources.rows])))
    note = "Each run's MFU is counted again, as this run's is."
    return Section(_TITLE, blocks, note, _chart(report, report.mfu))


def _model_name(peer: Peer) -> str:
    return f"{peer.model} *" if peer.unverified else peer.model


def _table(report: Report) -> Table:
    runs: list[Peer | Report] = [*report.peers, report]
    rows = []
    for run in sorted(runs, key=lambda run: -(run.mfu or 0)):
        names = [_model_name(run), run.id] if isinstance(run, Peer) else ["this run", ""]
        devices = f"{run.num_devices or '?'} × {run.device}"
        context = short(run.seq_len) if run.seq_len else "?"
        rows.append([*names, devices, context, percent(run.mfu or 0)])
    header = ["published peers", "", "devices", "context", "MFU"]
    return Table(header, rows, text_columns=3)


def _chart(report: Report, mfu: float) -> BarChart:
    bars = []
    for peer in report.peers:
        label = f"{_model_name(peer)} on {plural(peer.num_devices, 'device')}"
        label += f", at {peer.seq_len:,} tokens"
        bars.append(Bar(label, peer.mfu, percent(peer.mfu), "plain", hatched=True))
    bars.append(Bar("▶ this run", mfu, percent(mfu)))
    bars.sort(key=lambda bar: -bar.value)
    return BarChart("This run among published ones", bars)


def _sources(report: Report) -> Facts:
    """Each source once, labelled with the id of its first run."""
    ids_by_source: dict[str, list[str]] = {}
    for peer in report.peers:
        caveat = f" (* unverified: {peer.unverified})" if peer.unverified else ""
        ids_by_source.setdefault(peer.source + caveat, []).append(peer.id)
    rows = []
    for source, ids in ids_by_source.items():
        rows.append((f"{ids[0]} …" if len(ids) > 1 else ids[0], source))
    return Facts(rows)
