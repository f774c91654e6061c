"""The section of a report that sets the run among published runs."""

from flopsight.core.quantities import percent, short
from flopsight.reports.charts import Bar, BarChart, percent_axis
from flopsight.reports.document import Facts, HtmlOnly, Section, SectionBlock, Table, TextOnly
from flopsight.reports.report import Peer, Report


def section(report: Report) -> Section:
    sources = _sources(report)
    blocks: list[SectionBlock] = [TextOnly(_table(report)), TextOnly(sources)]
    if not report.mfu or report.verdict.status == "above-peak":
        return Section(blocks=blocks)
    # The chart does not show the runs' ids, so HTML does not label the sources with them.
    blocks.append(HtmlOnly(Facts([("source", source) for _, source in sources.rows])))
    note = "With their devices and context. Each is counted again, as this run is."
    return Section("Published peers", blocks, note, _chart(report, report.mfu))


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
    header = ["published peers", "", "devices", "context", f"MFU by {report.convention}"]
    return Table(header, rows, text_columns=3)


def _chart(report: Report, mfu: float) -> BarChart:
    bars = []
    for peer in report.peers:
        label = f"{_model_name(peer)} on {peer.num_devices:,}, at {peer.seq_len:,}"
        bars.append(Bar(label, peer.mfu, percent(peer.mfu), "plain", hatched=True))
    bars.append(Bar("▶ this run", mfu, percent(mfu)))
    bars.sort(key=lambda bar: -bar.value)
    axis = percent_axis(f"MFU by {report.convention}")
    return BarChart("This run among published ones", bars, axis)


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
