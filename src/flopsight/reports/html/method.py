"""A report's basis in a line, and its method in a paragraph for a paper."""

from flopsight.core.quantities import duration, percent, plural, short, si, speed
from flopsight.core.version import __version__
from flopsight.reports.report import Report

_COUNTS = {
    "exact": "the matrix multiplications and convolutions that the model needs, with any "
    "attention over the query-key pairs that its mask allows, and without recomputation",
    "unmasked": "the matrix multiplications and convolutions, with any attention over every "
    "query-key pair, and without recomputation",
    "6nd": "the 6ND rule (2ND for inference), where N is the active parameters with embeddings",
    "palm": "PaLM's rule, 6N + 12LHQT for a token (a third of that for inference)",
    "given": "the job's own count",
}
_PEAKS = {
    "datasheet": "dense datasheet peak",
    "measured": "measured matmul peak",
    "blended": "dense peak, blended by each precision's share of the work",
}


def _devices(report: Report) -> str:
    return (
        f"{report.num_devices or 1:,} × {report.device_name or 'device'}"
        if report.num_devices
        else report.device_name or ""
    )


def _window(report: Report) -> str:
    """The time that the MFU is taken over."""
    if report.totals:
        steps = report.totals.steady_steps
        return f"{steps:,} steady steps" if steps else "the logged steps"
    if report.serving:
        return f"{duration(report.serving.steady_time_s)} under load"
    if report.breakdown and report.breakdown.traces:
        profiled = report.breakdown.profiled_steps
        return plural(profiled, "profiled step") if profiled else "the whole of a profiler trace"
    return ""


def _partly(report: Report) -> str:
    world = report.world
    if world is None or not world.missing_ranks:
        return ""
    return f"from {world.world_size - len(world.missing_ranks):,} of {world.world_size:,} ranks"


def basis(report: Report) -> str:
    said = [_devices(report)]
    if report.peak_flops_per_s:
        kind = _PEAKS.get(report.peak_basis or "", "given peak").partition(",")[0]
        said.append(f"{speed(report.peak_flops_per_s)} {kind}, in {report.dtype}")
    said += [f"FLOPs by {report.convention}"] * bool(report.convention)
    return " · ".join(filter(None, [*said, _window(report), _partly(report)]))


def paragraph(report: Report) -> str:
    doubted = any(finding.severity == "error" for finding in report.findings)
    if report.mfu is None or not report.peak_flops_per_s or doubted:
        return ""
    rule = _COUNTS.get(report.convention or "", f"the rule of {report.convention}")
    work = ""
    if report.model_flops_per_token:
        length = f" at a mean length of {short(report.seq_len)} tokens" if report.seq_len else ""
        work = f" That is {si(report.model_flops_per_token, 'FLOP')} for each token{length}."
    over = f" over {_window(report)}" * bool(_window(report))
    rate = f", at {short(report.tokens_per_s)} tokens/s" if report.tokens_per_s else ""
    said = [
        f"Model FLOPS Utilization (MFU) is {percent(report.mfu)}{over}{rate}: model FLOP/s "
        f"divided by the {_PEAKS.get(report.peak_basis or '', 'given peak')} of "
        f"{_devices(report) or 'the devices'}, {speed(report.peak_flops_per_s)} each in "
        f"{report.dtype}.",
        f"FLOPs are counted as {rule}; a multiply-add is two.{work}",
    ]
    if report.recorded:
        said.append("Padding that a batch's mask shows is not counted.")
    elif report.totals or report.world:
        said.append("Any padding counts as work, since the evidence cannot tell it apart.")
    if _partly(report):
        said.append(f"The evidence is {_partly(report)}, which stand for the rest.")
    if report.gaps:
        said.append(f"The count leaves out: {'; '.join(report.gaps[:5])}.")
    others = [(n, s) for n, s in report.mfu_by_convention.items() if n in ("6nd", "palm")]
    if others := [(n, s) for n, s in others if n != report.convention]:
        names = {"6nd": "the 6ND rule", "palm": "PaLM's"}
        said.append(f"It is {' and '.join(f'{percent(s)} by {names[n]}' for n, s in others)}.")
    if report.hfu and report.hfu > report.mfu * 1.001:
        said.append(
            f"With recomputed and repeated work, hardware utilization is {percent(report.hfu)}."
        )
    totals = report.totals
    if totals and totals.sustained_mfu and totals.wall_time_s:
        said.append(
            f"Over all {duration(totals.wall_time_s)} of wall time, with warm-up and pauses, it is "
            f"{percent(totals.sustained_mfu)}."
        )
    if report.mbu and report.mfu_ceiling:
        said.append(
            f"Weights and cache use {percent(report.mbu)} of the memory bandwidth, and the "
            f"roofline allows {percent(report.mfu_ceiling)} MFU."
        )
    if report.ofu is not None:
        said.append(
            f"Hardware counters show the tensor cores at {percent(report.ofu)} of the peak."
        )
    return " ".join([*said, f"It was computed with flopsight {__version__}."])
