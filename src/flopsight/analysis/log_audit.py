"""Which rule and which peak give the figure that a framework printed.

A printed rate, times the step's time, is the work that the framework charged. That is matched,
since it does not change with the pace.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from flopsight.analysis.run import Run
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import LOG_ONLY_CONVENTIONS, MAIN_CONVENTIONS, Ledger
from flopsight.core.measures import PADDED, TOKENS
from flopsight.core.peak import A100_PEAK
from flopsight.core.quantities import percent, short, speed
from flopsight.reports.report import Report
from flopsight.reports.results.training import LoggedFigures
from flopsight.sources.logs.runs import LoggedRun

_TOLERANCE = 0.0025
# Half of the last digit that frameworks print: of an MFU, and of a rate in FLOP/s.
_MFU_ROUNDING = 0.00005
_RATE_ROUNDING = 0.05e12
_PEAK_TOLERANCE = 0.01
# verl's MFU is by a timer inside the one whose time it prints for the update.
_UPDATE_TIMER_TOLERANCE = 0.04
_RULE_WITH_RECOMPUTE = "megatron@2021-04-09"
# The rules of a framework's forks and of its older releases, where they have names of their own.
_RELATED_RULES = {
    "megatron": ("megatron-deepspeed",),
    "gpt-neox": ("gpt-neox-2023", _RULE_WITH_RECOMPUTE),
}
# NeMo 1 takes the vocabulary of the model that the run is named after.
_NEMO_VOCABULARIES = (32000, 51200, 128256)


@dataclass(frozen=True, kw_only=True)
class PrintedFigures:
    """What a framework printed of its own speed.

    `flops` is the work that it charged for a token. If it printed an MFU and no FLOP rate,
    only `flops_per_peak` is known: that work divided by the peak that it assumed.
    """

    run: LoggedRun
    mfu: float | None
    flops_per_s: float | None
    flops: float | None
    flops_per_peak: float | None


def printed_figures(
    run: LoggedRun, device_tokens: float | None, step_tokens: float | None
) -> PrintedFigures:
    """`device_tokens` are one device's tokens in one unit of the log's amounts."""
    settings, steady = run.settings, run.steady
    tflops, unit_tflop, unit_s_at_peak = map(run.median, ("tflops", "tflops_s", "mfu_s"))
    if unit_tflop:
        unit_flops = unit_tflop * 1e12
    else:
        unit_flops = (settings.flops_per_s or 0) * steady.seconds / steady.amount
    token_flops = unit_flops / device_tokens if unit_flops and device_tokens else None
    if settings.step_flops and step_tokens:
        token_flops = settings.step_flops / step_tokens
    return PrintedFigures(
        run=run,
        mfu=run.median("mfu"),
        flops_per_s=tflops * 1e12 if tflops else settings.flops_per_s,
        flops=token_flops,
        flops_per_peak=unit_s_at_peak / device_tokens if unit_s_at_peak and device_tokens else None,
    )


class _LogExplanation(NamedTuple):
    """One way in which the framework may have come to its figure.

    `ratio` is the work that it charged over this way's count. `guesses` counts an accounting
    `error` and a peak other than the likeliest. `remoteness` ranks the convention, from 0.
    """

    convention: str
    error: Code | None
    peak: float | None
    ratio: float
    guesses: int
    remoteness: int


def attach_log_audit(report: Report, run: Run, printed: PrintedFigures | None) -> Report:
    """The report with the framework's own figure, if it has a log, and what explains it."""
    if printed is None:
        return replace(report, logged=LoggedFigures())
    peak = _stated_peak(printed, run)
    explanations = list(_explanations(printed, run, peak))
    best = _best_fit(explanations, printed)
    if best and best.peak:
        peak = best.peak
    if not printed.mfu:
        peak = None

    findings = list(_peak_findings(peak, run))
    if best:
        findings.append(_explained_finding(printed, best, peak, report))
    elif explanations:
        findings.append(_unexplained_finding(printed, explanations, report))
    figures = LoggedFigures(
        log=printed.run.log.source,
        framework=printed.run.log.framework,
        reported_mfu=printed.mfu,
        reported_flops_per_s_per_device=printed.flops_per_s,
        reported_convention=best.convention if best else None,
        reported_peak_flops_per_s=peak,
        generation_share=printed.run.median("generation_share"),
        update_mfu=update_mfu(run, printed.run),
    )
    return replace(report, logged=figures, findings=by_severity([*report.findings, *findings]))


def update_mfu(run: Run, logged: LoggedRun) -> float | None:
    """The MFU of an RL step's update alone, if the log times that. The run counts no other work."""
    mfu, share = run.share_of_peak(run.flops.model_flops), logged.median("update_share")
    epochs = logged.settings.update_epochs or 1
    return epochs * mfu / share if mfu and share and run.speed_source == "log" else None


def unexplained_ratio(printed: PrintedFigures, run: Run) -> float | None:
    """The work that the framework charged over the nearest count, if no rule gives its figure."""
    peak = _stated_peak(printed, run)
    if not printed.flops and peak in (None, A100_PEAK):
        # An MFU alone may be over any peak.
        return None
    explanations = list(_explanations(printed, run, peak))
    if not explanations or _best_fit(explanations, printed):
        return None
    return _nearest(explanations).ratio


def _stated_peak(printed: PrintedFigures, run: Run) -> float | None:
    """The peak that the log names, or else the one that its rate and its MFU imply."""
    if printed.run.settings.peak or not (printed.mfu and printed.flops_per_s):
        return printed.run.settings.peak
    implied = printed.flops_per_s / printed.mfu
    return next((peak for peak in _likely_peaks(run) if abs(implied / peak - 1) < 0.003), implied)


def _likely_peaks(run: Run) -> list[float]:
    """The job's peak, then those that are taken by mistake: 16-bit, an A100's, and 2:4-sparse."""
    job_peak, peak_16bit = run.hardware.peak_flops_per_s, run.hardware.peak_16bit_flops_per_s
    sparse_peak = 2 * (peak_16bit or job_peak or 0)
    return [peak for peak in (job_peak, peak_16bit, A100_PEAK, sparse_peak) if peak]


def _charged_by_peak(
    printed: PrintedFigures, run: Run, stated_peak: float | None
) -> list[tuple[float | None, float]]:
    """Each peak that the framework may have used, the likeliest first, with a token's FLOPs."""
    if printed.flops:
        return [(None, printed.flops)]
    if not printed.flops_per_peak:
        return []
    peaks = [stated_peak] if stated_peak else []
    # A stated peak is sure, unless it is only the framework's default.
    if stated_peak in (None, A100_PEAK):
        peaks += _likely_peaks(run)
    return [(peak, printed.flops_per_peak * peak) for peak in peaks]


def _explanations(
    printed: PrintedFigures, run: Run, stated_peak: float | None
) -> Iterator[_LogExplanation]:
    """Every convention, with and without each accounting error, over every possible peak."""
    flops = run.flops
    positions = flops.counts.get(PADDED + TOKENS) or flops.counts.get(TOKENS)
    # What a log leaves open is work that its framework does not charge either.
    if not positions or (flops.is_too_uncertain and run.speed_source != "log"):
        return
    epochs = printed.run.settings.update_epochs or 1
    charged = _charged_by_peak(printed, run, stated_peak)
    for name, total_flops in flops.by_convention.items():
        remoteness = _remoteness(name, printed.run.log.rule)
        if remoteness is None:
            continue
        for error, count in _counts_by_error(
            name, total_flops * epochs / positions, printed.run, run.model
        ):
            for place, (peak, token_flops) in enumerate(charged):
                guesses = int(error is not None) + int(place > 0)
                yield _LogExplanation(name, error, peak, token_flops / count, guesses, remoteness)


def _remoteness(convention: str, rule: str | None) -> int | None:
    """How unlikely a framework with this `rule` is to use a convention. None if it cannot."""
    if convention == rule:
        return 0
    if convention.partition("@")[0] == rule or convention in _RELATED_RULES.get(rule or "", ()):
        return 1
    if convention in MAIN_CONVENTIONS:
        return 2
    # With so many rules, another framework's would often fit by chance.
    if rule:
        return None
    return 4 if "@" in convention or convention in LOG_ONLY_CONVENTIONS else 3


def _counts_by_error(
    convention: str, token_flops: float, run: LoggedRun, ledger: Ledger
) -> Iterator[tuple[Code | None, float]]:
    """A token's FLOPs as they are, and with each accounting error that is worth trying."""
    yield None, token_flops
    # With so many rules, one of them would fit almost any error by chance.
    if convention == run.log.rule or convention in MAIN_CONVENTIONS:
        yield Code.HFU_AS_MFU, token_flops * 4 / 3
        if (inactive_params := (ledger.params or 0) - (ledger.active_params or 0)) > 0:
            yield Code.TOTAL_VS_ACTIVE, token_flops + 6 * inactive_params
    model = run.settings.model
    if model and run.log.framework == "NeMo" and convention.partition("@")[0] == run.log.rule:
        for vocab in _NEMO_VOCABULARIES:
            yield Code.REPORTED_VOCABULARY, token_flops + 6 * model.hidden * (vocab - model.vocab)


def _best_fit(
    explanations: list[_LogExplanation], printed: PrintedFigures
) -> _LogExplanation | None:
    """The simplest explanation that gives the figure, to the digits that were printed."""
    if printed.flops_per_s:
        rounding = _RATE_ROUNDING / printed.flops_per_s
    else:
        rounding = _MFU_ROUNDING / (printed.mfu or 1)
    tolerance = _TOLERANCE + min(rounding, 0.02)
    if printed.run.median("update_share"):
        tolerance += _UPDATE_TIMER_TOLERANCE
    fits = [each for each in explanations if abs(each.ratio - 1) <= tolerance]
    # Of a framework's older rules that agree, the latest is named.
    fits.sort(key=lambda fit: fit.convention, reverse=True)
    return min(
        fits,
        key=lambda fit: (fit.guesses, fit.remoteness, round(abs(fit.ratio - 1), 4)),
        default=None,
    )


def _nearest(explanations: list[_LogExplanation]) -> _LogExplanation:
    """The closest of the explanations that need no guess."""
    plain = [each for each in explanations if not each.guesses]
    return min(plain, key=lambda each: abs(each.ratio - 1))


def _describe(printed: PrintedFigures) -> str:
    if printed.mfu:
        return f"an MFU of {percent(printed.mfu)}"
    return f"{speed(printed.flops_per_s)} per device" if printed.flops_per_s else "its total FLOPs"


def _explained_finding(
    printed: PrintedFigures, best: _LogExplanation, peak: float | None, report: Report
) -> Finding:
    message = (
        f"The log gives {_describe(printed)}, which comes from the `{best.convention}` FLOP formula"
    )
    message += f", divided by a peak of {speed(peak)}." if peak else "."
    error = Code.HFU_AS_MFU if best.convention == _RULE_WITH_RECOMPUTE else best.error
    if error is Code.HFU_AS_MFU:
        message += " That counts recomputed work too, which makes it HFU."
    elif error is Code.TOTAL_VS_ACTIVE:
        message += (
            f" That counts all {short(report.params or 0)} parameters, though a token uses only "
            f"{short(report.active_params or 0)}."
        )
    elif error is Code.REPORTED_VOCABULARY:
        message += (
            " That uses another model's vocabulary size: NeMo picks its formula by the run's name."
        )
    if report.mfu:
        message += (
            f" This report's {percent(report.mfu)} uses the `{report.convention}` convention."
        )
    action = "Compare figures only under one convention and one peak; --convention chooses it."
    if error:
        return error.warning(message, action)
    return Code.REPORTED_EXPLAINED.info(message, action)


def _unexplained_finding(
    printed: PrintedFigures, explanations: list[_LogExplanation], report: Report
) -> Finding:
    nearest = _nearest(explanations)
    action = (
        "Check the model, --seq-len, --num-devices and the batch. A fork may have its own FLOP "
        "formula."
    )
    if report.origin == "params":
        action = "Give --model: a framework's FLOP formula needs the architecture."
    return Code.REPORTED_UNEXPLAINED.warning(
        message=f"The log gives {_describe(printed)}, and no known convention or peak explains "
        f"that. It is {nearest.ratio:.3f} times the count of the nearest convention, "
        f"`{nearest.convention}`.",
        action=action,
    )


def _peak_findings(log_peak: float | None, run: Run) -> Iterator[Finding]:
    """A warning if the log's MFU is over another peak than the job's."""
    job_peak, peak_16bit = run.hardware.peak_flops_per_s, run.hardware.peak_16bit_flops_per_s
    if not (log_peak and job_peak) or abs(log_peak / job_peak - 1) < _PEAK_TOLERANCE:
        return
    code, cause = Code.REPORTED_PEAK, "another device's"
    if abs(log_peak / job_peak / 2 - 1) < _PEAK_TOLERANCE:
        code, cause = Code.SPARSE_PEAK, "the 2:4-sparse one"
    elif peak_16bit and abs(log_peak / peak_16bit - 1) < _PEAK_TOLERANCE:
        cause = "the 16-bit one"
    elif log_peak == A100_PEAK:
        cause = "an A100's, which frameworks take by default"
    yield code.warning(
        message=f"The log's MFU assumes a peak of {speed(log_peak)}, which is {cause}. This job's "
        f"{run.hardware.dtype} peak is {speed(job_peak)}, so that alone makes the log's figure "
        f"{job_peak / log_peak:.2f} times what it would be.",
        action="Quote this report's MFU instead.",
    )
