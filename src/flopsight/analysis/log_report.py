"""The report of a log: steady MFU, the framework's own figure, and sustained MFU by timestamps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flopsight.analysis import log_audit, noise, timeline
from flopsight.analysis.analyze import Beside, finished
from flopsight.analysis.coverage import low_coverage
from flopsight.analysis.utilization import Evidence, flops_by_convention, score
from flopsight.analysis.waterfall import lost_time
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, TOKENS, Counts
from flopsight.core.peak import Peak
from flopsight.core.quantities import duration, percent, plural
from flopsight.reports.result import Report
from flopsight.reports.results.evidence import LogReport, RunReport
from flopsight.sources.logs.log import BETWEEN, DEVICE_TOKENS, SEQUENCES, STEPS, WARM_UP, Sums
from flopsight.sources.logs.runs import LoggedRun, Totals, totals

_FEW_STEPS = 5
_FITS_THE_CLOCK = 0.9
_MOSTLY_COUNTED = 0.95
_CHANGED = 1.25
_LEAST_LIKELY_MFU = 0.001
_IMPLAUSIBLE = Code.IMPLAUSIBLY_LOW.warning(
    message="MFU is under 0.1%. A figure is probably in the wrong unit.",
    action="Check that the batch is that of all devices. If a table's step time is in "
    "milliseconds, say so with --columns step_time_ms=NAME.",
)


@dataclass(frozen=True, kw_only=True)
class Size:
    """What turns a log's amounts and seconds into tokens and time.

    `tokens` are in one unit of the log, over all devices, or on one if their number is not known.
    `scale` is the true seconds in one of the log's, which may be `inferred` from timestamps.
    """

    devices: int | None
    tokens: float | None
    step_tokens: float | None
    scale: float | None
    inferred: bool = False

    def printed(self, run: LoggedRun) -> log_audit.Printed:
        each = self.tokens and self.tokens / (self.devices or 1)
        known = self.devices or run.log.unit == DEVICE_TOKENS
        return log_audit.printed(run, each if known else None, self.step_tokens)


def report_log(
    run: LoggedRun,
    size: Size,
    *,
    ledger: Ledger,
    sample: Counts,
    peak: Peak | None,
    convention: str | None,
    findings: list[Finding],
    beside: Beside,
) -> LogReport:
    """`sample` has the measures of some sequences like the job's."""
    log, steady, scale = run.log, run.steady, size.scale
    # Where a log has rates alone, its amounts are as far from true as its seconds.
    stretch = 1 if log.timed or log.unit == STEPS else scale
    time_scale = scale if log.unit == STEPS else 1
    rate = (
        size.tokens * steady.amount / steady.seconds / time_scale
        if size.tokens and time_scale
        else None
    )
    step_s = steady.seconds * scale / steady.steps if scale and log.per_step else None
    step_s = step_s or (size.step_tokens / rate if size.step_tokens and rate else None)
    tokens = (rate or 0) * (step_s or 1)
    counts = {name: n * tokens / sample[PADDED + TOKENS] for name, n in sample.items() if tokens}
    evidence = Evidence(
        ledger=ledger,
        counts=counts,
        time_s=step_s or 1,
        num_devices=size.devices or 1,
        peak=peak if size.devices or log.unit == DEVICE_TOKENS else None,
        steps=1 if step_s else None,
        micro_batch=run.facts.micro_batch,
    )
    report = _rounded(
        score(evidence, convention if counts and ledger.conventions() else None), size
    )
    if size.devices is None:
        report = _of_unknown_devices(report, log.unit == DEVICE_TOKENS)
    if log.unit == SEQUENCES:
        batch = steady.amount / steady.steps * (stretch or 0) * log.per_step
        report = replace(
            report,
            global_batch=report.global_batch or batch or None,
            sequences_per_s=steady.amount / steady.seconds,
        )
    if size.inferred:
        report, stretch = replace(report, tokens_per_step=None, global_batch=None), None
    if run.facts.recompute == "unknown" and ledger.recompute == "none":
        report = replace(report, hfu=None, recompute="unknown")
    per_token = {name: n / tokens for name, n in flops_by_convention(ledger, counts).items()}
    reported, explanations = log_audit.audit(run, size.printed(run), report, per_token)

    whole = totals(run, scale or 1)
    clocked = bool(log.clocked and scale and whole.wall_s)
    fits = steady.wall_s >= _FITS_THE_CLOCK * (steady.seconds - steady.unclocked) * (scale or 0)
    sustained = (
        report.mfu * whole.useful_s / whole.wall_s if report.mfu and clocked and fits else None
    )
    counted = log.numbered or log.clocked
    total = None
    if counted and size.devices and size.tokens and stretch:
        total = whole.amount * stretch * size.tokens * sample[TOKENS] / sample[PADDED + TOKENS]
        even = whole.steps * round(report.tokens_per_step or 0)
        total = even if abs(even - total) < 0.002 * total else total
    findings = [*report.findings, *findings, *log.findings, *explanations]
    findings += _findings(run, size, whole, clocked, fits)
    findings += [_IMPLAUSIBLE] * ((report.mfu or 1) < _LEAST_LIKELY_MFU and report.device != "cpu")
    findings += low_coverage(beside.profile, True) if beside.profile and report.mfu else ()
    flops = report.model_flops_per_token
    found = LogReport(
        **vars(replace(report, findings=by_severity(findings))),
        **vars(reported),
        sustained_mfu=sustained,
        total_steps=round(whole.steps) if log.numbered else None,
        total_tokens=round(total) if total else None,
        total_model_flops=round(total * flops) if total and flops else None,
        wall_time_s=whole.wall_s if clocked and fits else None,
        steady_steps=round(steady.steps) if log.numbered else None,
        steady_time_s=steady.seconds * scale if scale and counted else None,
        attempts=len(run.starts),
        lost_time=lost_time(whole.lost, whole.wall_s, sustained) if clocked and fits else (),
        stragglers=(),
        **timeline.of_log(run, report.mfu, scale),
    )
    found = replace(found, noise=noise.of([b for start in run.starts for b in start.batches]))
    like_steps = (whole.useful_s if found.wall_time_s else found.steady_time_s or 0) / (step_s or 1)
    return finished(found, beside, like_steps or 1)


def audited(report: RunReport, run: LoggedRun, size: Size) -> RunReport:
    """A record's report, with the figure that the same job's log printed."""
    real = 1 - (report.padding_share or 0)
    unit = (report.model_flops_per_token or 0) * real / (report.mfu or 1)
    per_token = {name: share * unit for name, share in report.mfu_by_convention.items() if unit}
    reported, findings = log_audit.audit(run, size.printed(run), report, per_token)
    return replace(report, **vars(reported), findings=(*report.findings, *findings))


def _rounded(report: Report, size: Size) -> Report:
    """Rates are printed to a few digits, so a step's size comes out a little off."""
    own, known = report.tokens_per_step, size.step_tokens
    if own and known and abs(own / known - 1) < 0.01:
        batch = report.global_batch and round(report.global_batch * known / own, 6)
        report = replace(report, tokens_per_step=known, global_batch=batch)
    return replace(report, seq_len=report.seq_len and round(report.seq_len, 6))


def _of_unknown_devices(report: Report, per_device: bool) -> Report:
    if per_device:
        return replace(
            report,
            num_devices=None,
            tokens_per_s=None,
            sequences_per_s=None,
            tokens_per_step=None,
            global_batch=None,
        )
    return replace(
        report, num_devices=None, tokens_per_s_per_device=None, model_flops_per_s_per_device=None
    )


def _findings(
    run: LoggedRun, size: Size, whole: Totals, clocked: bool, fits: bool
) -> Iterator[Finding]:

    steady = run.steady
    if steady.steps < _FEW_STEPS and not any(f.code == Code.WHOLE_RUN for f in run.log.findings):
        yield Code.FEW_STEPS.warning(
            f"The figure rests on {plural(steady.lines, 'line')} of the log.",
            "Give a log of at least ten steps.",
        )
    if clocked and not fits:
        yield Code.CLOCK_MISMATCH.warning(
            f"By their timestamps, the steady steps took {duration(steady.wall_s)}. By the log's "
            f"own figures they took {duration(steady.seconds * (size.scale or 1))}, which is "
            "longer. So there is no sustained MFU.",
            "Check the batch and --num-devices. A launcher may also stamp lines when it gets them.",
        )
    charged = [
        n for start in run.starts for k in ("least", "most") for n in start.medians.get(k, ())
    ]
    if charged and (change := max(charged) / min(charged)) > _CHANGED:
        yield Code.JOB_CHANGED.warning(
            f"The work that the log charges a device for a token varies {change:.1f}-fold. So the "
            "devices, the model or the length changed midway, and this MFU is of neither part.",
            "Report the lines of each part by themselves.",
        )
    if size.inferred:
        yield Code.STEP_TIME_INFERRED.info(
            "The log has a rate and no batch, so the step time is from its timestamps. Time that "
            "is lost in every step does not show in sustained MFU.",
            "Give --global-batch or --tokens.",
        )
    paused = [s for start in run.starts for kind, s in start.steady.items() if kind != BETWEEN]
    own_timer = sum(each.wall_s - each.seconds * (size.scale or 1) for each in paused)
    if sum(each.lines for each in paused) > steady.lines / 2 and own_timer < 0.005 * whole.wall_s:
        yield Code.PAUSES_IN_STEPS.warning(
            "Most lines follow a checkpoint or an evaluation, whose time may be inside their "
            "steps'.",
            "Log more often than you save or evaluate.",
        )
    left: dict[str, Sums] = {}
    for start in run.starts:
        left |= {kind: left.get(kind, Sums()) + sums for kind, sums in start.left_out.items()}
    slow = [kind for kind in left if kind != WARM_UP and whole.lost.get(kind)]
    if slow and not (clocked and fits):
        share = sum(whole.lost[kind] for kind in slow) / whole.wall_s
        kinds = ", ".join(f"{left[kind].lines} for {kind}" for kind in slow)
        yield Code.LINES_LEFT_OUT.info(
            f"Slow lines are left out of the steady steps: {kinds}."
            + f" They add {percent(share)} to the logged time." * (run.log.rule != "nanogpt"),
            "With timestamps on its lines, a log gives sustained MFU too.",
        )
    weights = run.median("loss_tokens")
    if (
        weights
        and size.devices
        and size.tokens
        and (real := weights / size.tokens) < _MOSTLY_COUNTED
    ):
        yield Code.PADDING.warning(
            f"{percent(1 - real)} of the positions have no loss: they are padding, or prompts. "
            "The log's rate counts them, and so does this MFU.",
            "Pack sequences, or batch them by length.",
        )
