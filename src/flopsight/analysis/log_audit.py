"""Which rule and which peak give the figure that a framework printed.

A printed rate, times the step's time, is the work that the framework charged. That is matched,
since it does not change with the pace.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from flopsight.analysis.flop_totals import FlopTotals
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import SHOWN
from flopsight.core.measures import PADDED, TOKENS
from flopsight.core.quantities import percent, short, speed
from flopsight.reports.report import Report
from flopsight.reports.results.training import LoggedFigures
from flopsight.sources.logs.runs import LoggedRun

_TOLERANCE = 0.0025
# Half of the last digit that frameworks print: of an MFU, and of a rate in FLOP/s.
_MFU_DIGIT, _RATE_DIGIT = 0.00005, 0.05e12
_SAME_PEAK = 0.01
_A100 = 312e12
_WITH_RECOMPUTE = "megatron@2021-04-09"
# NeMo 1 takes the vocabulary of the model that the run is named after.
_VOCABULARIES = (32000, 51200, 128256)


@dataclass(frozen=True, kw_only=True)
class PrintedFigures:
    """`flops` is charged for a token. `flops_per_peak` is that over the framework's peak."""

    run: LoggedRun
    mfu: float | None
    flops_per_s: float | None
    flops: float | None
    flops_per_peak: float | None


def printed(run: LoggedRun, tokens: float | None, step_tokens: float | None) -> PrintedFigures:
    """`tokens` are one device's in one of the log's amounts."""
    facts, steady = run.facts, run.steady
    rate, work, share = (run.median(name) for name in ("tflops", "tflops_s", "mfu_s"))
    work = work * 1e12 if work else (facts.flops_per_s or 0) * steady.seconds / steady.amount
    flops = work / tokens if work and tokens else None
    if facts.step_flops and step_tokens:
        flops = facts.step_flops / step_tokens
    return PrintedFigures(
        run=run,
        mfu=run.median("mfu"),
        flops_per_s=rate * 1e12 if rate else facts.flops_per_s,
        flops=flops,
        flops_per_peak=share / tokens if share and tokens else None,
    )


class _Reading(NamedTuple):
    rank: tuple[int, int]
    convention: str
    slip: Code | None
    peak: float | None
    ratio: float


def attach_log_audit(report: Report, flops: FlopTotals, said: PrintedFigures | None) -> Report:
    """The report with the framework's own figure, if it has a log, and what explains it."""
    if said is None:
        return replace(report, logged=LoggedFigures())
    positions = flops.counts.get(PADDED + TOKENS) or flops.counts.get(TOKENS)
    per_token = {}
    if positions and not flops.is_too_uncertain:
        per_token = {name: work / positions for name, work in flops.by_convention.items()}
    figures, findings = _audit(said, report, per_token)
    return replace(report, logged=figures, findings=by_severity([*report.findings, *findings]))


def _audit(
    said: PrintedFigures, report: Report, per_token: Mapping[str, float]
) -> tuple[LoggedFigures, list[Finding]]:
    """`per_token` has each convention's FLOPs for a position of the batch."""
    run, log = said.run, said.run.log
    peak = run.facts.peak
    if said.mfu and said.flops_per_s and not peak:
        peak = said.flops_per_s / said.mfu
        peak = next((each for each in _peaks(report) if abs(peak / each - 1) < 0.003), peak)
    readings = list(_readings(run, said, report, per_token, peak))
    digit = _RATE_DIGIT / said.flops_per_s if said.flops_per_s else _MFU_DIGIT / (said.mfu or 1)
    fits = [each for each in readings if abs(each.ratio - 1) <= _TOLERANCE + min(digit, 0.02)]
    # Of a framework's older rules that agree, the latest is named.
    fits.sort(key=lambda each: each.convention, reverse=True)
    best = min(fits, key=lambda r: (r.rank, round(abs(r.ratio - 1), 4)), default=None)
    if best and said.mfu:
        peak = best.peak or peak
    found = LoggedFigures(
        log=log.source,
        framework=log.framework,
        reported_mfu=said.mfu,
        reported_flops_per_s_per_device=said.flops_per_s,
        reported_convention=best and best.convention,
        reported_peak_flops_per_s=peak if said.mfu else None,
    )
    figure = f"an MFU of {percent(said.mfu)}" if said.mfu else "its total FLOPs"
    if said.flops_per_s and not said.mfu:
        figure = f"{speed(said.flops_per_s)} per device"
    findings = list(_of_peak(found, report))
    if best:
        findings += _explained(figure, best, found, report)
    elif readings:
        findings.append(_unexplained(figure, readings, report))
    return found, findings


def _peaks(report: Report) -> list[float]:
    """This device's, then those that are taken by mistake."""
    own = report.peak_flops_per_s
    wide = (
        own
        and report.mfu
        and report.mfu_vs_16bit_peak
        and own * report.mfu / report.mfu_vs_16bit_peak
    )
    return [each for each in (own, wide, _A100, 2 * (wide or own or 0)) if each]


def _readings(
    run: LoggedRun,
    said: PrintedFigures,
    report: Report,
    per_token: Mapping[str, float],
    stated: float | None,
) -> Iterator[_Reading]:
    charged: list[tuple[int, float | None, float]] = [(0, None, said.flops)] if said.flops else []
    if said.flops_per_peak and not charged:
        # A stated peak is sure, unless it is only the framework's default.
        peaks = [stated] * bool(stated) + _peaks(report) * (stated in (None, _A100))
        charged = [(min(n, 1), p, said.flops_per_peak * p) for n, p in enumerate(peaks) if p]
    idle = max(0, (report.params or 0) - (report.active_params or 0))
    model, rule = run.facts.model, run.log.rule
    for name, flops in per_token.items():
        own = name.partition("@")[0] == rule
        if "@" in name and rule and not own:
            continue
        tier = (
            (name != rule)
            + (not own)
            + (not own and name not in SHOWN)
            + 2 * (not own and "@" in name)
        )
        slips: dict[Code | None, list[float]] = {None: [flops]}
        # With so many rules, one of them would fit almost any slip by chance.
        if name == rule or name in SHOWN:
            slips[Code.HFU_AS_MFU] = [flops * 4 / 3]
            slips[Code.TOTAL_VS_ACTIVE] = [flops + 6 * idle] * bool(idle)
        if own and model and run.log.framework == "NeMo":
            slips[Code.REPORTED_VOCABULARY] = [
                flops + 6 * model.hidden * (v - model.vocab) for v in _VOCABULARIES
            ]
        for slip, counts in slips.items():
            for count in counts:
                for doubt, peak, work in charged:
                    yield _Reading((bool(slip) + doubt, tier), name, slip, peak, work / count)


def _explained(
    figure: str, best: _Reading, found: LoggedFigures, report: Report
) -> Iterator[Finding]:
    peak = found.reported_peak_flops_per_s
    how = f"the rule {best.convention}" + (f", over a peak of {speed(peak)}" if peak else "")
    slip = Code.HFU_AS_MFU if best.convention == _WITH_RECOMPUTE else best.slip
    cause = {
        Code.HFU_AS_MFU: "That counts recomputed work too, which makes it HFU.",
        Code.TOTAL_VS_ACTIVE: f"That charges all {short(report.params or 0)} parameters, though a "
        f"token visits {short(report.active_params or 0)}.",
        Code.REPORTED_VOCABULARY: "That is with another model's vocabulary: NeMo picks its "
        "formula by the run's name.",
    }
    ours = f" By {report.convention} MFU is {percent(report.mfu)}." if report.mfu else ""
    yield (slip or Code.REPORTED_EXPLAINED).finding(
        severity="warning" if slip else "info",
        message=f"The log gives {figure}, which comes from {how}."
        + (f" {cause[slip]}" if slip else "")
        + ours,
        action="Compare figures only under one convention and one peak; --convention chooses it.",
    )


def _unexplained(figure: str, readings: list[_Reading], report: Report) -> Finding:
    nearest = min((r for r in readings if not r.rank[0]), key=lambda r: abs(r.ratio - 1))
    action = (
        "Check the model, --seq-len, --num-devices and the batch. A fork may have its own rule."
    )
    if report.origin == "params":
        action = "Give --model: a framework's rule needs the architecture."
    return Code.REPORTED_UNEXPLAINED.warning(
        message=f"The log gives {figure}, and no known convention or peak explains that. The "
        f"nearest is {nearest.convention}, of whose count it is {nearest.ratio:.3f} times.",
        action=action,
    )


def _of_peak(found: LoggedFigures, report: Report) -> Iterator[Finding]:
    theirs, ours = found.reported_peak_flops_per_s, report.peak_flops_per_s
    if not (theirs and ours) or abs(theirs / ours - 1) < _SAME_PEAK:
        return
    code, cause = Code.REPORTED_PEAK, "another device's"
    if abs(theirs / ours / 2 - 1) < _SAME_PEAK:
        code, cause = Code.SPARSE_PEAK, "the 2:4-sparse one"
    elif report.mfu_vs_16bit_peak and abs(theirs / _peaks(report)[1] - 1) < _SAME_PEAK:
        cause = "the 16-bit one"
    elif theirs == _A100:
        cause = "an A100's, which frameworks take by default"
    yield code.warning(
        message=f"The log's MFU is over a peak of {speed(theirs)}, which is {cause}. This job's "
        f"{report.dtype} peak is {speed(ours)}, so that alone makes the log's figure "
        f"{ours / theirs:.2f} times what it would be.",
        action="Quote the figure of this report.",
    )
