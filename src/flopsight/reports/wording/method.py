"""How a report's MFU was measured: in one line, and in a paragraph to paste into a paper."""

from collections.abc import Iterator

from flopsight.core.quantities import duration, percent, plural, short, si, speed
from flopsight.core.version import __version__
from flopsight.reports.document import HtmlOnly, Paragraph, Placement, Section
from flopsight.reports.report import Report
from flopsight.reports.wording.terms import count_name

_CONVENTIONS = {
    "exact": "the matrix multiplications and convolutions that the model needs, with any "
    "attention over the query-key pairs that its mask allows, and without recomputation",
    "unmasked": "the matrix multiplications and convolutions, with any attention over every "
    "query-key pair, and without recomputation",
    "6nd": "the 6ND rule (2ND for inference), where N is the active parameters with embeddings",
    "palm": "PaLM's rule, 6N + 12LHQT for a token (a third of that for inference)",
    "given": "the job's own count",
}
_WELL_KNOWN_CONVENTIONS = {"6nd": "the 6ND rule", "palm": "PaLM's"}
_PEAKS = {
    "datasheet": "dense datasheet peak",
    "measured": "measured matmul peak",
    "blended": "dense peak",
}


def basis_line(report: Report, *, with_model: bool) -> str:
    parts = [report.model if with_model and report.origin != "log" else None, _devices(report)]
    if report.peak_flops_per_s:
        parts.append(f"{speed(report.peak_flops_per_s)} {_peak_kind(report)}, in {report.dtype}")
    if report.convention:
        parts.append(count_name(report.convention))
    parts += [time_window(report), partial_ranks(report)]
    return " · ".join(filter(None, parts))


def section(report: Report) -> Section:
    """The paragraph for a paper. There is none if an error puts the MFU in doubt."""
    has_error = any(finding.severity == "error" for finding in report.findings)
    if report.mfu is None or not report.peak_flops_per_s or has_error:
        return Section()
    sentences = [
        _definition(report, report.mfu, report.peak_flops_per_s),
        *_how_flops_are_counted(report),
        *_related_figures(report),
        f"It was computed with flopsight {__version__}.",
    ]
    paragraph = HtmlOnly(Paragraph(" ".join(sentences), "quote"))
    note = "To paste into a paper. One click selects it."
    return Section("Method", [paragraph], note, placement=Placement.BOTTOM)


def hfu_differs(report: Report) -> bool:
    """Whether HFU is above MFU by more than rounding."""
    return (report.hfu or 0) > 1.001 * (report.mfu or 0)


def _devices(report: Report) -> str:
    if report.num_devices:
        return f"{report.num_devices:,} × {report.device_name or 'device'}"
    return report.device_name or ""


def _peak_kind(report: Report) -> str:
    return _PEAKS.get(report.peak_basis or "", "given peak")


def time_window(report: Report) -> str:
    """The time that the MFU is taken over."""
    if report.totals:
        steps = report.totals.steady_steps
        return plural(steps, "steady step") if steps else "the logged steps"
    if report.serving:
        return f"{duration(report.serving.steady_time_s)} under load"
    if report.breakdown and report.breakdown.traces:
        steps_traced = report.breakdown.profiled_steps
        if steps_traced:
            return plural(steps_traced, "profiled step")
        return "a part of a trace" if report.breakdown.window == "range" else "a whole trace"
    return ""


def partial_ranks(report: Report) -> str:
    """How many ranks left evidence, if some did not."""
    world = report.world
    if world is None or not world.missing_ranks:
        return ""
    return f"from {world.world_size - len(world.missing_ranks):,} of {world.world_size:,} ranks"


def _definition(report: Report, mfu: float, peak_flops_per_s: float) -> str:
    figure = percent(mfu)
    if window := time_window(report):
        figure += f" over {window}"
    if report.tokens_per_s:
        figure += f", at {short(report.tokens_per_s)} tokens/s"
    peak = _peak_kind(report)
    if report.peak_basis == "blended":
        peak += ", blended by each precision's share of the work"
    return (
        f"Model FLOPS Utilization (MFU) is {figure}: model FLOP/s divided by the {peak} of "
        f"{_devices(report) or 'the devices'}, {speed(peak_flops_per_s)} each in {report.dtype}."
    )


def _how_flops_are_counted(report: Report) -> Iterator[str]:
    rule = _CONVENTIONS.get(report.convention or "", f"the rule of {report.convention}")
    yield f"FLOPs are counted as {rule}; a multiply-add is two."
    if report.model_flops_per_token:
        length = f" at a mean length of {short(report.seq_len)} tokens" if report.seq_len else ""
        yield f"That is {si(report.model_flops_per_token, 'FLOP')} for each token{length}."
    if report.recorded:
        yield "Padding that a batch's mask shows is not counted."
    elif report.totals or report.world:
        yield "Any padding counts as work, since the evidence cannot tell it apart."
    if ranks := partial_ranks(report):
        yield f"The evidence is {ranks}, which are taken to represent the rest."
    if report.gaps:
        yield f"The count leaves out: {'; '.join(report.gaps[:5])}."


def _related_figures(report: Report) -> Iterator[str]:
    by_other_conventions = [
        f"{percent(mfu)} by {_WELL_KNOWN_CONVENTIONS[name]}"
        for name, mfu in report.mfu_by_convention.items()
        if name in _WELL_KNOWN_CONVENTIONS and name != report.convention
    ]
    if by_other_conventions:
        yield f"It is {' and '.join(by_other_conventions)}."
    if report.hfu and hfu_differs(report):
        hfu = percent(report.hfu)
        yield f"With recomputed and repeated work, Hardware FLOPS Utilization (HFU) is {hfu}."
    totals = report.totals
    if totals and totals.sustained_mfu and totals.wall_time_s:
        yield (
            f"Over all {duration(totals.wall_time_s)} of wall time, with warm-up and pauses, it is "
            f"{percent(totals.sustained_mfu)}."
        )
    if report.mbu and report.mfu_ceiling:
        yield (
            f"Weights and cache use {percent(report.mbu)} of the memory bandwidth, and the "
            f"roofline allows {percent(report.mfu_ceiling)} MFU."
        )
    if report.ofu is not None:
        yield f"Hardware counters show the tensor cores at {percent(report.ofu)} of the peak."
