"""A training log as a `Run`: its steady steps, and by its timestamps its totals and lost time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flopsight.analysis import log_audit, noise
from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.analysis.runs.lost_time import lost_time
from flopsight.analysis.runs.timeline import log_timeline
from flopsight.analysis.runs.trace_coverage import low_coverage_findings
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, TOKENS, Counts
from flopsight.core.peak import Peak, utilization
from flopsight.core.quantities import duration, percent, plural
from flopsight.core.steady_state import FEWEST_STEADY_STEPS
from flopsight.counting.flop_totals import Bounds, count_flops, peak_for_ledger
from flopsight.reports.results.training import RunTotals
from flopsight.sources.logs.log import BETWEEN, DEVICE_TOKENS, SEQUENCES, STEPS, WARM_UP
from flopsight.sources.logs.runs import LoggedRun, LoggedTotals, totals

# The timestamps must span this share of the time that the log's own figures add up to.
_LEAST_CLOCK_SHARE = 0.9
_LEAST_LOSS_TOKEN_SHARE = 0.95
_MOST_WORK_VARIATION = 1.25


@dataclass(frozen=True, kw_only=True)
class LogUnits:
    """What turns a log's amounts and seconds into tokens and time.

    `tokens` are in one unit of the log, over all devices, or on one if their number is not known.
    `scale` is the true seconds in one of the log's, which may be `inferred` from timestamps.
    `timer_share` is the part of a step's true time that the log's own timer sees.
    """

    devices: int | None
    tokens: float | None
    step_tokens: float | None
    scale: float | None
    inferred: bool = False
    timer_share: float = 1

    def printed(self, run: LoggedRun) -> log_audit.PrintedFigures:
        """The MFU and the FLOPs that the framework itself printed."""
        device_tokens = None
        if self.tokens and (self.devices or run.log.unit == DEVICE_TOKENS):
            device_tokens = self.tokens / (self.devices or 1)
        return log_audit.printed_figures(run, device_tokens, self.step_tokens)


def run_from_log(
    logged: LoggedRun,
    units: LogUnits,
    *,
    ledger: Ledger,
    sample: Counts,
    peak: Peak | None,
    convention: str | None,
    findings: Sequence[Finding],
    evidence: AttachedEvidence,
    bounds: Bounds | None,
) -> Run:
    """The log's run. `sample` has the measures of some sequences like the job's."""
    run = steady_run(logged, units, ledger, sample, peak, convention)
    run = replace(run, flops=replace(run.flops, bounds=bounds))
    whole = totals(logged, units.scale or 1)
    has_clock = bool(logged.log.clocked and units.scale and whole.wall_s)
    if units.inferred and logged.log.has_partial_timer:
        # The timer's rate need not hold between the timestamps.
        has_clock = False
    steady = logged.steady
    logged_s = (steady.seconds - steady.unclocked) * (units.scale or 0)
    clock_agrees = steady.wall_s >= _LEAST_CLOCK_SHARE * logged_s
    real_share = sample[TOKENS] / sample[PADDED + TOKENS]
    run_totals = _totals(logged, units, run, whole, real_share, has_clock and clock_agrees)

    findings = [*findings, *logged.log.findings]
    if logged.settings.token_total and not logged.settings.token_total.has_padding:
        findings = [finding for finding in findings if finding.code != Code.LOG_COUNTS_PADDING]
    findings += _findings(logged, units, whole, has_clock, clock_agrees)
    if run.mfu and evidence.profile:
        findings += low_coverage_findings(evidence.profile, has_model=True)
    steps_s = whole.useful_s if run_totals.wall_time_s else run_totals.steady_time_s or 0
    return replace(
        run,
        findings=tuple(findings),
        evidence=replace(evidence, printed=units.printed(logged)),
        equivalent_steps=steps_s / (run.speed.step_time_s or 1) or 1,
        totals=run_totals,
    )


def steady_run(
    logged: LoggedRun,
    units: LogUnits,
    ledger: Ledger,
    sample: Counts,
    peak: Peak | None,
    convention: str | None,
) -> Run:
    """The work of the mean steady step. If the log gives a rate and no steps, that of a second."""
    tokens_per_s, step_s = _pace(logged, units)
    window_s = step_s or 1
    counts: Counts = {}
    if tokens_per_s:
        tokens = tokens_per_s * window_s
        counts = {name: n * tokens / sample[PADDED + TOKENS] for name, n in sample.items()}

    # A log of one device's tokens gives an MFU without the number of devices.
    device_s = None
    if units.devices or logged.log.unit == DEVICE_TOKENS:
        device_s = window_s * (units.devices or 1)
    peak = peak_for_ledger(peak, ledger, counts) if peak and device_s else None
    flops = count_flops(ledger, counts, convention if counts and ledger.conventions() else None)
    if logged.settings.recompute == "unknown" and ledger.recompute == "none":
        ledger, flops = replace(ledger, recompute="unknown"), replace(flops, hardware_flops=None)
    return Run(
        model=ledger,
        flops=flops,
        device_s=device_s,
        hardware=Hardware.with_peak(peak, units.devices),
        speed=_speed(logged, units, counts, step_s),
        speed_source="log",
    )


def _pace(logged: LoggedRun, units: LogUnits) -> tuple[float | None, float | None]:
    """The tokens in a second, and the seconds in a step."""
    log, steady = logged.log, logged.steady
    tokens_per_s = step_s = None
    time_scale = units.scale if log.unit == STEPS else 1 / units.timer_share
    if units.tokens and time_scale:
        tokens_per_s = units.tokens * steady.amount / steady.seconds / time_scale
    if units.scale and log.per_step:
        step_s = steady.seconds * units.scale / steady.steps
    if not step_s and units.step_tokens and tokens_per_s:
        step_s = units.step_tokens / tokens_per_s
    return tokens_per_s, step_s or None


def _amount_scale(logged: LoggedRun, units: LogUnits) -> float | None:
    """The true amount in one of the log's.

    If it prints only rates, its amounts are rate times time, and so need the time's scale too.
    """
    if logged.log.timed or logged.log.unit == STEPS:
        return 1
    return units.scale and units.scale * units.timer_share


def _speed(logged: LoggedRun, units: LogUnits, counts: Counts, step_s: float | None) -> Speed:
    """As much of the speed and the batch as the log shows."""
    log, steady = logged.log, logged.steady
    speed = Speed.of(counts, step_s or 1, 1 if step_s else None, units.devices or 1)
    step_tokens, batch = speed.tokens_per_step, speed.global_batch
    # Rates are printed to a few digits, so a step's size comes out a little off.
    if step_tokens and units.step_tokens and abs(step_tokens / units.step_tokens - 1) < 0.01:
        batch = batch and round(batch * units.step_tokens / step_tokens, 6)
        step_tokens = units.step_tokens

    if units.devices is None and log.unit == DEVICE_TOKENS:
        speed = replace(speed, tokens_per_s=None, sequences_per_s=None)
        step_tokens = batch = None
    elif units.devices is None:
        speed = replace(speed, tokens_per_s_per_device=None)
    if log.unit == SEQUENCES:
        speed = replace(speed, sequences_per_s=steady.amount / steady.seconds * units.timer_share)
        if not batch and log.per_step:
            batch = steady.amount / steady.steps * (_amount_scale(logged, units) or 0) or None
    if units.inferred:
        step_tokens = batch = None
    return replace(
        speed,
        tokens_per_step=step_tokens,
        global_batch=batch,
        seq_len=speed.seq_len and round(speed.seq_len, 6),
        micro_batch=logged.settings.micro_batch,
        noise=noise.of([each for start in logged.starts for each in start.batches]),
    )


def _totals(
    logged: LoggedRun,
    units: LogUnits,
    run: Run,
    whole: LoggedTotals,
    real_share: float,
    is_timed: bool,
) -> RunTotals:
    """The whole run's figures. `is_timed` says that timestamps agree with the log's own times."""
    log, steady = logged.log, logged.steady
    sustained_mfu = None
    if is_timed and run.mfu and run.model_flops_per_s_per_device:
        device_flops = run.model_flops_per_s_per_device * whole.useful_s
        sustained_mfu = utilization(device_flops, whole.wall_s, run.hardware.peak_flops_per_s)

    has_length = log.numbered or log.clocked
    amount_scale = None if units.inferred else _amount_scale(logged, units)
    tokens = None
    if has_length and units.devices and units.tokens and amount_scale:
        tokens = whole.amount * amount_scale * units.tokens * real_share
        in_whole_steps = whole.steps * round(run.speed.tokens_per_step or 0)
        if abs(in_whole_steps - tokens) < 0.002 * tokens:
            tokens = in_whole_steps
    token_flops = None if run.flops.is_too_uncertain else run.flops.model_flops_per_token
    points, pauses = log_timeline(logged, run.mfu, units.scale)
    return RunTotals(
        sustained_mfu=sustained_mfu,
        total_steps=round(whole.steps) if log.numbered else None,
        total_tokens=round(tokens) if tokens else None,
        total_model_flops=round(tokens * token_flops) if tokens and token_flops else None,
        wall_time_s=whole.wall_s if is_timed else None,
        steady_steps=round(steady.steps) if log.numbered else None,
        steady_time_s=steady.seconds * units.scale if units.scale and has_length else None,
        attempts=len(logged.starts),
        lost_time=lost_time(whole.lost, whole.wall_s, sustained_mfu) if is_timed else (),
        timeline=points,
        pauses=pauses,
    )


def _findings(
    logged: LoggedRun, units: LogUnits, whole: LoggedTotals, has_clock: bool, clock_agrees: bool
) -> Iterator[Finding]:
    steady = logged.steady
    is_whole_run = any(finding.code == Code.WHOLE_RUN for finding in logged.log.findings)
    if steady.steps < FEWEST_STEADY_STEPS and not is_whole_run:
        yield Code.FEW_STEPS.warning(
            f"The figure is based on only {plural(steady.lines, 'line')} of the log.",
            "Give a log of at least ten steps.",
        )
    if has_clock and not clock_agrees:
        yield Code.CLOCK_MISMATCH.warning(
            f"By their timestamps, the steady steps took {duration(steady.wall_s)}. By the log's "
            f"own figures they took {duration(steady.seconds * (units.scale or 1))}, which is "
            "longer. So there is no sustained MFU.",
            "Check the batch and --num-devices. A launcher may also add timestamps late, when it "
            "receives the lines.",
        )
    if (change := _charged_work_variation(logged)) > _MOST_WORK_VARIATION:
        yield Code.JOB_CHANGED.warning(
            f"The log's FLOPs per token and device vary {change:.1f}-fold. So the devices, the "
            "model or the sequence length changed midway, and this MFU describes neither part.",
            "Split the log, and report each part separately.",
        )
    if units.timer_share < 1:
        yield Code.PARTIAL_TIMER.info(
            f"The log's own timer sees only {units.timer_share:.0%} of each step, so the speed is "
            "taken from the log's timestamps.",
            "The rest is outside the training engine: loading data, generating, or another model's "
            "passes.",
        )
    if units.inferred and logged.log.has_partial_timer:
        yield Code.PARTIAL_TIMER.warning(
            "The speed comes from a timer that covers only the training engine's passes. Without a "
            "batch size, the timestamps cannot show how much of a step that leaves out.",
            "Give --global-batch or --tokens.",
        )
    elif units.inferred:
        yield Code.STEP_TIME_INFERRED.info(
            "The log has a rate but no batch size, so the step time is from its timestamps. Time "
            "that is lost in every step does not show in sustained MFU.",
            "Give --global-batch or --tokens.",
        )
    if _steps_may_hold_pauses(logged, units, whole):
        yield Code.PAUSES_IN_STEPS.warning(
            "Most log lines follow a checkpoint or an evaluation, so their step times may include "
            "it.",
            "Log more often than you save or evaluate.",
        )
    if not (has_clock and clock_agrees):
        yield from _slow_line_findings(logged, whole)
    loss_tokens = logged.median("loss_tokens")
    if loss_tokens and units.devices and units.tokens:
        loss_share = loss_tokens / units.tokens
        if loss_share < _LEAST_LOSS_TOKEN_SHARE:
            yield Code.PADDING.warning(
                f"{percent(1 - loss_share)} of the positions have no loss: they are padding, or "
                "prompts. The log's rate counts them, and so does this MFU.",
                "Pack sequences, or batch them by length.",
            )


def _charged_work_variation(logged: LoggedRun) -> float:
    """The most work that the framework charged a device for a token, over the least."""
    charged: list[float] = []
    for start in logged.starts:
        charged += [*start.medians.get("least", ()), *start.medians.get("most", ())]
    return max(charged) / min(charged) if charged else 1


def _steps_may_hold_pauses(logged: LoggedRun, units: LogUnits, whole: LoggedTotals) -> bool:
    """Whether most lines follow a pause, and the timestamps show no time outside their steps."""
    paused = [s for start in logged.starts for kind, s in start.steady.items() if kind != BETWEEN]
    outside_steps_s = sum(sums.wall_s - sums.seconds * (units.scale or 1) for sums in paused)
    paused_lines = sum(sums.lines for sums in paused)
    return paused_lines > logged.steady.lines / 2 and outside_steps_s < 0.005 * whole.wall_s


def _slow_line_findings(logged: LoggedRun, whole: LoggedTotals) -> Iterator[Finding]:
    lines_by_kind = Counter[str]()
    for start in logged.starts:
        for kind, sums in start.left_out.items():
            if kind != WARM_UP and whole.lost.get(kind):
                lines_by_kind[kind] += sums.lines
    if not lines_by_kind:
        return
    kinds = ", ".join(f"{lines} for {kind}" for kind, lines in lines_by_kind.items())
    message = f"Slow log lines are left out of the steady steps: {kinds}."
    if logged.log.rule != "nanogpt":
        share = sum(whole.lost[kind] for kind in lines_by_kind) / whole.wall_s
        message += f" They add {percent(share)} to the logged time."
    action = "With timestamps on its lines, a log gives sustained MFU too."
    yield Code.LINES_LEFT_OUT.info(message, action)
