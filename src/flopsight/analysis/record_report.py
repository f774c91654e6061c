"""The report of a metered run: steady MFU, sustained MFU, and the time between them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from flopsight.analysis import noise, pace, stragglers, telemetry, timeline, warmup
from flopsight.analysis.analyze import Beside, finished
from flopsight.analysis.components import (
    MOST_UNCERTAINTY,
    CountedWork,
    component_shares,
    count_check,
    counted_work,
    estimate_finding,
)
from flopsight.analysis.coverage import Expected, low_coverage, mismatch
from flopsight.analysis.observed_peak import observed_peak
from flopsight.analysis.ranks import Attempt, gather, summed
from flopsight.analysis.utilization import Evidence, score
from flopsight.analysis.waterfall import lost_time
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import priced
from flopsight.core.measures import SEQUENCES, TOKENS, Counts, Span, uniform
from flopsight.core.quantities import percent, plural
from flopsight.core.record import Basis, Interval, Record, merged
from flopsight.core.work import summed_work, total_audit, total_work
from flopsight.reports.result import Report, Verdict
from flopsight.reports.results.evidence import ComponentShare, CountCheck, LostTime, RunReport

_FEW_STEPS = 5
_DATA_WAIT_SHARE = 0.05
_PADDING_SHARE = 0.10
_OWN_LENGTHS = Code.SEQ_LEN_UNUSED.info(
    message="The record has the lengths of its sequences, and they are counted, not --seq-len.",
    action="If the meter was given a wrong seq_len, use `flopsight calc` with the rate above.",
)


def report_run(
    run: Record,
    *,
    convention: str | None = None,
    seq_len: int | None = None,
    rebase: Callable[[Basis, int], Basis] = lambda basis, world_size: basis,
    beside: Beside | None = None,
) -> RunReport:
    """`rebase` replaces what was recorded about the model, the peak or the layout."""
    attempts = [attempt for read in run.attempts if (attempt := gather(read()))]
    if not attempts:
        raise InputError(f"{run.source} holds no complete record yet. Try again after a step.")
    for attempt in attempts:
        attempt.basis = rebase(attempt.basis, attempt.lead.world_size)
    stepped = [a for a in attempts if any(interval.steps for interval in a.lead.intervals)]
    last = (stepped or attempts)[-1]
    ledger = priced(last.basis.ledger)

    def completed(counts: Counts) -> Counts:
        if seq_len and TOKENS in counts and SEQUENCES not in counts:
            return {**counts, **uniform(ledger.measures(), counts[TOKENS], Span(seq_len))}
        return counts

    totals = [completed(attempt.total_counts()) for attempt in attempts]
    everything = summed(totals)
    own_lengths = seq_len and all(SEQUENCES in a.total_counts() for a in stepped)
    alike = [attempt for attempt in stepped if _same_job(attempt, last)]
    steady = merged([_steady(attempt) for attempt in alike])
    # Only the measures that every step has, so that the totals and the rate share a convention.
    counts = {name: n for name, n in completed(steady.counts).items() if name in everything}
    works = [attempt.total_work() for attempt in attempts]
    if steady.steps:
        counted = counted_work(last.basis, counts, steady.work, last.components)
    else:
        counted = counted_work(last.basis, everything, summed_work(works), last.components)
    has_work = bool(everything) or any(works)
    report = score(
        Evidence(
            ledger=counted.ledger,
            counts=counted.counts,
            time_s=steady.step_s,
            num_devices=last.num_devices,
            peak=observed_peak(last.basis, steady.work or summed_work(works)),
            steps=steady.steps,
            micro_batch=_micro_batch(last),
            repeated=counted.repeated,
        ),
        convention if has_work and counted.ledger.conventions() else None,
    )

    chosen = report.convention
    each_attempt = [
        counted_work(attempt.basis, own_counts, own_work)
        for attempt, own_counts, own_work in zip(attempts, totals, works, strict=True)
        if own_counts or own_work
    ]
    work = [each.ledger.flops(chosen, each.counts) if chosen else None for each in each_attempt]
    flops = None if None in work or not chosen else sum(filter(None, work))
    check = count_check(total_audit(attempt.own.whole.audit for attempt in attempts))
    report = _with_range(report, counted, check)
    gaps = _gaps(attempts)
    wall_s = sum(attempt.wall_s for attempt in attempts) + sum(gaps)
    sustained = None
    is_withheld = report.mfu is None and report.mfu_range is not None
    if flops is not None and report.peak_flops_per_s and wall_s and not is_withheld:
        capacity = sum(
            (attempt.wall_s + gap) * _capacity(attempt, last, report.peak_flops_per_s)
            for attempt, gap in zip(attempts, gaps, strict=True)
        )
        sustained = flops / capacity

    findings = [*report.findings, *run.findings, *(f for a in attempts for f in a.findings)]
    findings += [_OWN_LENGTHS] * bool(own_lengths)
    findings += _findings(report, steady, last, has_work, len(stepped) - len(alike))
    slow = stragglers.find(last, report.mfu)
    stretches = _stretches(attempts, alike)
    change = pace.slowdown(stretches)
    findings += stragglers.findings(last, slow)
    findings += pace.findings(stretches, change, report.mfu)
    beside = beside or Beside()
    own = telemetry.counters(last, [interval for _, interval in stretches], report)
    profile, counters = beside.profile, beside.counters
    if own and not (counters and counters.uses):
        fits = {**own.measured, **counters.measured} if counters else own.measured
        counters = replace(own, measured=fits)
    like_steps = _like_steps(attempts)
    pieces = [(warmup.size(w) or w.steps, w.step_s) for _, w in stretches]
    if profile:
        if profile.world_size not in (1, last.lead.world_size):
            raise InputError(
                f"the record has {plural(last.lead.world_size, 'rank')}, and the traces' job "
                f"{profile.world_size}. Give the record and the traces of one job."
            )
        if profile.on_device and report.device == "cpu":
            raise InputError(
                "the record is of a CPU, and the traces are of a GPU. Give those of one job."
            )
        findings += low_coverage(profile, True) if flops else ()
        each = (flops or 0) / last.num_devices / (like_steps or 1) * (profile.steps or 0)
        findings += mismatch(profile, _expected(report, each), "record")
        profile = replace(profile, micro_batches=profile.micro_batches or _micro_batches(last))
    whole = RunReport(
        **vars(replace(report, findings=by_severity(findings), noise=noise.of(pieces))),
        record=run.source,
        sustained_mfu=sustained,
        total_steps=sum(interval.steps for a in attempts for interval in a.lead.intervals),
        total_tokens=round(everything[TOKENS]) if TOKENS in everything else None,
        total_model_flops=None if flops is None else round(flops),
        wall_time_s=wall_s,
        steady_steps=steady.steps,
        steady_time_s=steady.step_s,
        attempts=len(attempts),
        lost_time=_lost_time(attempts, sum(gaps), wall_s, sustained),
        slowdown_step=change.step if change else None,
        world_size=last.lead.world_size,
        layout=_layout(last),
        missing_ranks=tuple(last.missing),
        stragglers=slow,
        telemetry=telemetry.summary(last.ranks),
        profiles=run.profiles,
        components=_components(attempts, totals),
        count_check=check,
        rank_steps=tuple(timeline.rank_steps(last)),
        **timeline.of_record(attempts, report.mfu),
    )
    beside = replace(beside, profile=profile, counters=counters)
    return finished(whole, beside, like_steps, _optimizer_share(steady, counted, chosen))


def _with_range(report: Report, counted: CountedWork, check: CountCheck | None) -> Report:
    """Where the work is not known exactly, the MFU has a range. A wide one replaces it."""
    if report.convention not in ("exact", "unmasked"):
        return report
    bounds = counted.bounds(counted.ledger.flops(report.convention, counted.counts) or 0)
    if bounds is None or report.mfu is None:
        return report
    low, high = bounds
    findings = report.findings
    if high is not None:
        findings = (*findings, estimate_finding(high - 1, check))
    mfu_range = (low * report.mfu, None if high is None else high * report.mfu)
    if high is not None and high - 1 <= MOST_UNCERTAINTY:
        return replace(report, mfu_range=mfu_range, findings=findings)
    verdict = report.verdict
    if verdict.status != "above-peak":
        findings = tuple(finding for finding in findings if finding.code != verdict.status)
        verdict = Verdict(status="not-judged", message="The work is not known well enough.")
    return replace(
        report,
        mfu=None,
        mfu_range=mfu_range,
        hfu=None,
        mfu_by_convention={},
        mfu_vs_sustained_peak=None,
        mfu_vs_16bit_peak=None,
        verdict=verdict,
        findings=findings,
    )


def _components(attempts: list[Attempt], totals: list[Counts]) -> tuple[ComponentShare, ...]:
    """Over all attempts. Their seconds are the lead's."""
    shares: dict[tuple[str, str], ComponentShare] = {}
    for attempt, counts in zip(attempts, totals, strict=True):
        own = attempt.own.whole
        seconds = {key: part.seconds for key, part in own.work.items()}
        steps_s = own.step_s - own.data_s
        for share in component_shares(
            attempt.basis, counts, attempt.total_work(), seconds, steps_s
        ):
            if earlier := shares.get((share.name, share.role)):
                flops = earlier.model_flops + share.model_flops
                share = replace(share, model_flops=flops, seconds=earlier.seconds + share.seconds)
            shares[share.name, share.role] = share
    return tuple(shares.values())


def _optimizer_share(steady: Interval, counted: CountedWork, convention: str | None) -> float:
    """The optimizer's matmuls, as a multiple of the model FLOPs."""
    flops = counted.ledger.flops(convention, counted.counts) if convention else None
    return total_work(steady.work.values()).optimizer_flops / flops if flops else 0.0


def _like_steps(attempts: list[Attempt]) -> float:
    """The run's work, in steps of the size of those that were profiled."""
    whole = merged([attempt.own.whole for attempt in attempts])
    profiled = merged([w for attempt in attempts for w in attempt.lead.intervals if w.profiled])
    if warmup.size(whole) and warmup.size(profiled):
        return warmup.size(whole) / warmup.size(profiled) * profiled.steps
    return whole.steps


def _expected(report: Report, flops: float) -> Expected:
    """Padding adds to the weights' work in proportion, and to attention's by the square."""
    shares, real = report.mfu_by_convention, 1 - (report.padding_share or 0) or 1
    own = report.mfu or 1
    least, most = (flops * shares.get(name, own) / own for name in ("exact", "unmasked"))
    return Expected(least, most / real + 2 * (most - least) * (1 / real**2 - 1 / real))


def _micro_batches(attempt: Attempt) -> int | None:
    steady = attempt.own.steady
    return round(steady.micro_batches / (steady.steps or 1)) or None


def _stretches(attempts: list[Attempt], alike: list[Attempt]) -> list[pace.Stretch]:
    stretches, steps = [], 0
    for attempt in attempts:
        if any(attempt is other for other in alike):
            stretches += pace.steady_stretches(attempt.lead.intervals, steps)
        steps += attempt.own.whole.steps
    return stretches


def _layout(attempt: Attempt) -> dict[str, int]:
    basis = attempt.basis
    dp = attempt.lead.world_size // (basis.tp * basis.pp * basis.cp)
    return {"dp": dp, "tp": basis.tp, "pp": basis.pp, "cp": basis.cp, "ep": basis.ep}


def _same_job(attempt: Attempt, last: Attempt) -> bool:
    def key(of: Attempt) -> object:
        ledger, peak = priced(of.basis.ledger), of.basis.peak
        return of.num_devices, ledger.terms, ledger.params, peak and (peak.device, peak.dtype)

    return key(attempt) == key(last)


def _capacity(attempt: Attempt, last: Attempt, last_rate: float) -> float:
    """FLOP/s of all devices. An attempt that died before its first step never learned its own."""
    own = attempt.basis.peak
    if own is None or _same_job(attempt, last):
        return last.num_devices * last_rate
    return attempt.num_devices * own.flops_per_s


def _steady(attempt: Attempt) -> Interval:
    """The lead's steady steps, with the work of all ranks."""
    own = attempt.own.steady
    return Interval(
        end_s=own.end_s,
        steps=own.steps,
        step_s=own.step_s,
        data_s=own.data_s,
        counts=dict(attempt.steady_counts(own.steps)) if own.steps else {},
        work=dict(attempt.steady_work(own.steps)) if own.steps else {},
    )


def _micro_batch(attempt: Attempt) -> float | None:
    own = merged(attempt.lead.intervals)
    sequences = own.counts.get(SEQUENCES)
    return sequences / own.micro_batches if sequences and own.micro_batches else None


def _gaps(attempts: list[Attempt]) -> list[float]:
    """The time before each attempt in which none was running."""
    ends = [attempts[0].lead.started, *(a.lead.started + a.wall_s for a in attempts)]
    return [max(0.0, a.lead.started - end) for a, end in zip(attempts, ends, strict=False)]


def _lost_time(
    attempts: list[Attempt], restarts_s: float, wall_s: float, sustained: float | None
) -> tuple[LostTime, ...]:
    seconds: dict[str, float] = {"restart": restarts_s}

    def add(name: str, time_s: float) -> None:
        seconds[name] = seconds.get(name, 0.0) + time_s

    for attempt in attempts:
        warm_up, steady, other, observed = map(merged, warmup.split(attempt.lead.intervals))
        add("data", steady.data_s)
        for name, part in (("warm-up", warm_up), ("profiler", other), ("meter", observed)):
            ratio = part.steps / steady.steps if steady.steps else 0
            if warmup.size(steady) and warmup.size(part):
                ratio = warmup.size(part) / warmup.size(steady)
            if steady.steps:
                add(name, max(0.0, part.step_s - ratio * (steady.step_s - steady.data_s)))
        whole = merged([warm_up, steady, other, observed])
        for name, time_s in whole.phases.items():
            add(name, time_s)
        add("shutdown", max(0.0, attempt.wall_s - whole.step_s - sum(whole.phases.values())))
    return lost_time(seconds, wall_s, sustained)


def _findings(
    report: Report, steady: Interval, last: Attempt, counted: bool, unlike: int
) -> Iterator[Finding]:
    if steady.steps < _FEW_STEPS:
        yield Code.FEW_STEPS.warning(
            f"After warm-up there {'is' if steady.steps == 1 else 'are'} "
            f"{plural(steady.steps, 'steady step')}, too few for a reliable MFU.",
            "Record at least ten steps.",
        )
    if steady.steps and not counted:
        yield Code.NO_WORK.warning(
            "Steps were timed, but nothing says how much work they did.",
            "Pass the batch, tokens= or flops= to meter.step, or --tokens to `flopsight run`.",
        )
    elif counted and report.convention is None and last.basis.observed:
        yield Code.NO_WORK.warning(
            "No matmul, convolution or attention was seen in the steps, so there is no MFU.",
            "If the work runs outside PyTorch's operators, give --model to `flopsight report`, or "
            "flops= to meter.step.",
        )
    elif counted and report.convention is None:
        yield Code.NO_MODEL.warning(
            "The work was recorded, but there is no count of the model to price it with.",
            "Give --model or --params to `flopsight report`, or flops= to meter.step.",
        )
    if counted and report.peak_flops_per_s is None:
        yield Code.NO_PEAK.warning(
            "The device's peak is not known, so there is no MFU.",
            "Give --device or --peak-tflops to `flopsight report`.",
        )
    if steady.data_s > _DATA_WAIT_SHARE * steady.step_s:
        yield Code.DATA_WAIT.warning(
            f"{percent(steady.data_s / steady.step_s)} of a steady step is spent waiting for "
            "data: the loader does not keep up.",
            "Add loader workers or prefetching, or tokenise ahead of time.",
        )
    if (report.padding_share or 0) > _PADDING_SHARE:
        yield Code.PADDING.warning(
            f"{percent(report.padding_share or 0)} of the positions are padding, which takes "
            "time and counts for nothing. Sequences of unlike length share a batch.",
            "Pack sequences, or batch them by length.",
        )
    if unlike:
        yield Code.JOB_CHANGED.warning(
            f"{plural(unlike, 'earlier attempt')} had another model, precision or number of "
            "devices. The steady figures leave those out; the totals and sustained MFU do not.",
            "Start a new run, without resuming, to measure a changed job.",
        )
    if last.lead.end_s is None:
        yield Code.UNFINISHED.info(
            "The record has no end: the job is still running, or it was killed.",
            "Report again later, if it is running. Steps after the last interval are not included.",
        )
