"""A report's worked arithmetic: each step from the inputs to the MFU, and related figures."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from flopsight.core.finding_codes import Code
from flopsight.core.ledger import MAIN_CONVENTIONS
from flopsight.core.quantities import (
    duration,
    figures,
    percent,
    percent_range,
    plural,
    short,
    si,
    speed,
)
from flopsight.reports.charts import Bar, BarChart
from flopsight.reports.document import Facts, Placement, Priority, Row, Section, SectionBlock
from flopsight.reports.report import Report
from flopsight.reports.results.breakdown import Breakdown, Ceiling
from flopsight.reports.results.training import LoggedFigures
from flopsight.reports.wording import terms
from flopsight.reports.wording.flop_count import ORIGINS, parameter_counts
from flopsight.reports.wording.method import hfu_differs, partial_ranks

_PHASES = {"train": "training", "unknown": "training or inference"}
_CEILING_SOURCES = {"user": "as given", "measured": "as measured"}
_GROUP_LABELS = {
    "attention": "attention projections",
    "attention_core": "attention scores",
    "mlp": "MLP",
}


class _Fact(NamedTuple):
    """A row of the arithmetic, and how soon it gets a line in a brief report."""

    label: str
    value: str
    priority: Priority = Priority.BASIS


def arithmetic_section(*blocks: SectionBlock) -> Section:
    """A part of the section that HTML has below its charts."""
    return Section("The arithmetic", blocks, placement=Placement.BOTTOM)


def facts_section(rows: Iterable[Row], priority: Priority) -> Section:
    return arithmetic_section(Facts(list(rows)))._replace(priority=priority)


def related_figures_section(report: Report) -> Section:
    """It comes before the tables that use its terms, since it spells them out."""
    return facts_section(_related_figures(report), Priority.MAIN_EVIDENCE)


def sections(report: Report, verbose: bool) -> Iterator[Section]:
    """Each step from the inputs to the MFU, or from a target MFU to a speed, and then the rest."""
    steps = _mfu_from_speed(report) if report.target_mfu is None else _speed_from_target(report)
    rows = [*_model(report), *steps, *_time_to_train(report)]
    if report.logged:
        rows += _generation(report.logged)
        if not _is_logs_figure_in_a_finding(report, verbose):
            rows += _logs_own_figure(report.logged)
    if report.expected_basis and report.verdict.status != "above-peak":
        rows.append(_Fact("expected for", report.expected_basis))
    rows += _batch(report)
    if report.breakdown:
        rows += _trace_basis(report.breakdown, verbose)
    if verbose:
        rows += _other_mfus(report)
    for label, value, priority in rows:
        yield facts_section([(label, value)], priority)
    for assumption in report.assumptions:
        section = facts_section([("assumed", assumption)], Priority.DOUBT)
        yield section._replace(if_left_out="assumptions")


def flop_shares_section(report: Report) -> Section:
    bars = [
        Bar(_GROUP_LABELS.get(group, group), share, percent(share))
        for group, share in report.flops_share_by_group.items()
    ]
    if len(bars) < 2:
        return Section()
    chart = BarChart("The model's FLOPs by part", bars)
    return Section("The model's FLOPs", note="Each part's share of the exact count.", chart=chart)


def _flops_per_token(report: Report) -> str:
    return si(report.model_flops_per_token or 0, "FLOP/token")


def _throughput(report: Report) -> str:
    return f"{short(report.tokens_per_s or 0)} tokens/s"


def _devices(report: Report) -> str:
    return plural(report.num_devices, "device") if report.num_devices else "each device"


def _model(report: Report) -> Iterator[_Fact]:
    if report.params:
        sizes = parameter_counts(report.params, report.active_params, report.trainable_params)
        notes = [report.model, *sizes, ORIGINS.get(report.origin)]
        yield _Fact(
            "model", f"{', '.join(filter(None, notes))}; {_PHASES.get(report.phase, report.phase)}"
        )
    if report.model_flops_per_token:
        work = _flops_per_token(report)
        if report.formula:
            work = f"{report.formula} = {work}"
        components = report.recorded.components if report.recorded else ()
        yield _Fact(
            "work",
            f"{work}, of all the components" if len(components) > 1 else work,
            Priority.ARITHMETIC,
        )


def _mfu_from_speed(report: Report) -> Iterator[_Fact]:
    throughput = _throughput(report)
    if report.tokens_per_step and report.step_time_s:
        step = f"{short(report.tokens_per_step)} tokens ÷ {duration(report.step_time_s)}"
        yield _Fact("throughput", f"{step} = {throughput}")
    elif report.tokens_per_s:
        yield _Fact("throughput", throughput)
    elif report.tokens_per_s_per_device:
        yield _Fact(
            "throughput", f"{short(report.tokens_per_s_per_device)} tokens/s on each device"
        )
    elif report.step_time_s:
        yield _Fact("step time", duration(report.step_time_s))

    achieved = speed(report.model_flops_per_s_per_device or 0)
    if report.model_flops_per_token and report.tokens_per_s:
        formula = f"{_flops_per_token(report)} × {throughput} ÷ {_devices(report)}"
        yield _Fact("achieved", f"{formula} = {achieved} per device", Priority.ARITHMETIC)
    elif report.model_flops_per_s_per_device:
        on_devices = f", on {_devices(report)}" if report.num_devices else ""
        if ranks := partial_ranks(report):
            on_devices += f", {ranks}"
        yield _Fact("achieved", f"{achieved} per device{on_devices}", Priority.ARITHMETIC)

    if report.peak_flops_per_s:
        yield _Fact("peak", _peak(report), Priority.MAIN_EVIDENCE)
    if report.mfu is not None:
        yield _Fact(
            "MFU",
            f"{achieved} ÷ {speed(report.peak_flops_per_s or 0)} = {percent(report.mfu)}",
            Priority.ARITHMETIC,
        )


def _speed_from_target(report: Report) -> Iterator[_Fact]:
    throughput = _throughput(report)
    achieved = speed(report.model_flops_per_s_per_device or 0)
    peak = speed(report.peak_flops_per_s or 0)
    yield _Fact("peak", _peak(report), Priority.MAIN_EVIDENCE)
    yield _Fact("target", f"{percent(report.target_mfu or 0)} × {peak} = {achieved} per device")
    formula = f"{achieved} × {_devices(report)} ÷ {_flops_per_token(report)}"
    yield _Fact("throughput", f"{formula} = {throughput}")
    if report.step_time_s and report.tokens_per_step:
        step = f"{short(report.tokens_per_step)} tokens ÷ {throughput}"
        yield _Fact("step time", f"{step} = {duration(report.step_time_s)}")


def _peak(report: Report) -> str:
    """The peak, its device, and where the figure comes from."""
    device = report.device_name
    if report.device and report.device != "cpu":
        device = f"{device} ({report.device})"
    each = ""
    if (report.num_devices or 1) > 1:
        each, device = " each", f"{report.num_devices:,} × {device or 'device'}"
    basis = {
        "datasheet": f"dense {report.dtype}, from the datasheet",
        "blended": f"dense {report.dtype}, blended by each precision's share of the work",
        "measured": f"{report.dtype}, measured as the {report.peak_source}",
    }.get(report.peak_basis or "", f"{report.dtype}, given by the user")
    return f"{speed(report.peak_flops_per_s or 0)}{each}: " + ", ".join(
        filter(None, (device, basis))
    )


def _time_to_train(report: Report) -> Iterator[_Fact]:
    if report.token_budget and report.time_to_train_s:
        time = f"{figures(report.days_to_train or 0)} days"
        in_best_unit = duration(report.time_to_train_s)
        if in_best_unit != time:
            time += f" ({in_best_unit})"
        formula = f"{short(report.token_budget)} tokens ÷ {_throughput(report)}"
        yield _Fact("time to train", f"{formula} = {time}")


def _related_figures(report: Report) -> Iterator[Row]:
    """How sure the MFU is, its HFU, and for inference the MBU and the roofline's ceiling."""
    if report.mfu is not None and report.mfu_range:
        yield (
            "range",
            f"{percent_range(report.mfu_range)}, since some of the work is only bounded",
        )
    if report.hfu is not None and hfu_differs(report):
        extra = f"{report.recompute} recompute"
        if report.recompute in ("none", "unknown", "traced"):
            extra = "work that is done again"
        yield "HFU", f"{percent(report.hfu)} ({terms.HFU}), with {extra}"
    if report.mfu is not None and report.ofu is not None:
        yield "OFU", f"{percent(report.ofu)} ({terms.OFU}), by the hardware's counters"
    if report.mfu_vs_16bit_peak is not None:
        yield "of 16-bit peak", percent(report.mfu_vs_16bit_peak)
    if report.mbu is not None and (bandwidth := report.bandwidth_bytes_per_s):
        moved = f"{si(bandwidth * report.mbu, 'B/s')} of weights and cache"
        yield "MBU", f"{percent(report.mbu)} ({terms.MBU}): {moved} ÷ {si(bandwidth, 'B/s')}"
    if report.mfu_ceiling and report.ceiling_share:
        rate = f"{short(report.tokens_per_s_ceiling or 0)} tokens/s"
        yield "ceiling", f"{rate}, bound by {report.bound}"


def _trace_basis(breakdown: Breakdown, verbose: bool) -> Iterator[_Fact]:
    if ranks := breakdown.ranks:
        mean_window_s = sum(rank.window_s for rank in ranks) / len(ranks)
        traced = f"{duration(mean_window_s)} of {plural(len(ranks), 'rank')}"
        if breakdown.profiled_steps:
            traced += f", {plural(breakdown.profiled_steps, 'step')}"
        if breakdown.window == "all":
            traced += ", first kernel to last"
        yield _Fact("traced", traced, Priority.ARITHMETIC)
    if breakdown.flops_coverage:
        work = f"{si(breakdown.trace_flops, 'FLOP')} a rank, " if breakdown.trace_flops else ""
        share = percent(breakdown.flops_coverage)
        yield _Fact(
            "counted", f"{work}in {share} of the arithmetic kernels' time", Priority.ARITHMETIC
        )
    if breakdown.ceiling and (verbose or breakdown.ceiling.basis != "catalogue"):
        yield _Fact("best rate", _ceiling(breakdown.ceiling))
    if bubble := breakdown.bubble:
        theory = "for its size in theory, give --pp and --micro-batches"
        if bubble.theory_share is not None:
            theory = (
                f"{percent(bubble.theory_share)} of a step in theory, for {bubble.stages} stages "
                f"and a micro-batch count of {bubble.micro_batches}"
            )
        yield _Fact("bubble", theory)


def _ceiling(ceiling: Ceiling) -> str:
    rate = speed(ceiling.flops_per_s)
    if ceiling.clock_hz and ceiling.rated_clock_hz:
        clock, rated = (f"{hz / 1e6:,.0f} MHz" for hz in (ceiling.clock_hz, ceiling.rated_clock_hz))
        return f"{rate}, at {clock} of the {rated} that the peak is rated at"
    source = _CEILING_SOURCES.get(ceiling.basis, "which large matmuls sustain on this device")
    return f"{rate}, {source}"


def _is_logs_figure_in_a_finding(report: Report, verbose: bool) -> bool:
    """A note that explains the figure is for --verbose."""
    codes = {finding.code for finding in report.findings}
    return Code.REPORTED_UNEXPLAINED in codes or (verbose and Code.REPORTED_EXPLAINED in codes)


def _generation(logged: LoggedFigures) -> Iterator[_Fact]:
    if logged.generation_share and logged.update_mfu:
        yield _Fact(
            "in a step",
            f"generation takes {logged.generation_share:.0%} of it; the update alone has "
            f"an MFU of {percent(logged.update_mfu)}",
        )


def _logs_own_figure(logged: LoggedFigures) -> Iterator[_Fact]:
    claims = []
    if logged.reported_mfu:
        claims.append(f"MFU {percent(logged.reported_mfu)}")
    if logged.reported_flops_per_s_per_device:
        claims.append(f"{speed(logged.reported_flops_per_s_per_device)} per device")
    if not claims:
        return
    convention = logged.reported_convention
    claims.append(f"by the rule of {convention}" if convention else "by no known rule")
    if logged.reported_peak_flops_per_s:
        claims.append(f"against a peak of {speed(logged.reported_peak_flops_per_s)}")
    yield _Fact("the log says", ", ".join(claims))


def _other_mfus(report: Report) -> Iterator[_Fact]:
    mfus = report.mfu_by_convention
    if len(mfus) > 1:
        yield _Fact(
            "by convention",
            _mfu_list({name: mfus[name] for name in mfus if name in MAIN_CONVENTIONS}),
        )
    if by_framework := {name: mfus[name] for name in mfus if name not in MAIN_CONVENTIONS}:
        yield _Fact("by framework", _mfu_list(by_framework))
    if report.mfu_vs_sustained_peak is not None:
        share = percent(report.mfu_vs_sustained_peak)
        rate = speed(report.sustained_peak_flops_per_s or 0)
        source = "as measured" if report.sustained_peak_basis == "measured" else "as published"
        yield _Fact("of matmul rate", f"{share} of the {rate} that large matmuls sustain, {source}")


def _mfu_list(mfus: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {percent(mfu)}" for name, mfu in mfus.items())


def _batch(report: Report) -> Iterator[_Fact]:
    parts = []
    if report.global_batch:
        parts.append(f"global batch {short(report.global_batch)}")
    if report.micro_batch:
        parts.append(f"micro-batch {short(report.micro_batch)}")
    if report.seq_len:
        parts.append(f"sequences of {short(report.seq_len)} tokens")
    if report.padding_share:
        parts.append(f"{percent(report.padding_share)} padding")
    if parts:
        yield _Fact("batch", ", ".join(parts), Priority.ARITHMETIC)
