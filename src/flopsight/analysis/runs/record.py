"""A meter's record as a `Run`: its steady steps, its totals, and the time between the two."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from flopsight.analysis import noise
from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.records import pace, telemetry
from flopsight.analysis.records.components import (
    component_shares,
    count_check,
    counted_work,
    estimate_finding,
    seconds_without_warm_up,
)
from flopsight.analysis.records.findings import record_findings
from flopsight.analysis.records.observed_peak import observed_peak
from flopsight.analysis.records.ranks import JobAttempt, combine_ranks, sum_counts
from flopsight.analysis.records.stragglers import find_stragglers, rank_findings
from flopsight.analysis.records.warmup import work_size
from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.analysis.runs.lost_time import lost_time
from flopsight.analysis.runs.timeline import record_timeline
from flopsight.analysis.runs.trace_coverage import (
    ExpectedFlops,
    low_coverage_findings,
    mismatch_findings,
)
from flopsight.core.counters import Counters
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.layout import JobSetup
from flopsight.core.ledger import Ledger, with_given_convention
from flopsight.core.measures import SEQUENCES, TOKENS, Counts, Span, uniform_counts
from flopsight.core.peak import utilization
from flopsight.core.quantities import plural
from flopsight.core.record import Record, TrainingBasis, merge_intervals
from flopsight.core.work import sum_work_by_component, total_audit, total_work
from flopsight.counting.flop_totals import count_flops, peak_for_ledger
from flopsight.reports.results.training import (
    ComponentShare,
    LostTime,
    RankStep,
    RecordDetails,
    RunTotals,
    World,
)
from flopsight.sources.profiler.profile import Profile

_SEQ_LEN_UNUSED = Code.SEQ_LEN_UNUSED.info(
    message="The record has its own sequence lengths, so --seq-len is ignored.",
    action="If the meter was given a wrong seq_len, use `flopsight calc` with the rate above.",
)


class _RecordAttempts:
    """The starts of one job. The steady figures are of those that are `alike` the `last` one.

    `seq_len` gives a length to the tokens that were recorded without one.
    """

    def __init__(self, attempts: list[JobAttempt], seq_len: int | None) -> None:
        self.all = attempts
        self.stepped = [each for each in attempts if each.lead.whole.steps]
        self.last = (self.stepped or attempts)[-1]
        self.alike = [each for each in self.stepped if _same_job(each, self.last)]
        self.steady = merge_intervals([each.steady_interval() for each in self.alike])
        self._seq_len = seq_len
        self.counts = [self.with_lengths(each.total_counts()) for each in attempts]
        self.works = [each.total_work() for each in attempts]
        self.all_counts = sum_counts(self.counts)
        self.has_work = bool(self.all_counts) or any(self.works)

    def with_lengths(self, counts: Counts) -> Counts:
        """`counts`, with the measures that follow from `seq_len` if they have no lengths."""
        if not self._seq_len or TOKENS not in counts or SEQUENCES in counts:
            return counts
        measures = with_given_convention(self.last.basis.ledger).measures()
        return {**counts, **uniform_counts(measures, counts[TOKENS], Span(self._seq_len))}

    def steady_and_stalls(self) -> tuple[list[pace.NumberedInterval], list[pace.NumberedInterval]]:
        """The lead's steady intervals and its stalls, in the attempts that are like the last."""
        steady, stalls = [], []
        steps_before = 0
        for attempt in self.all:
            if any(attempt is other for other in self.alike):
                kinds, intervals = attempt.lead_intervals, attempt.lead_log.intervals
                steady += pace.number_intervals(kinds.steady, intervals, steps_before)
                stalls += pace.number_intervals(kinds.stalls, intervals, steps_before)
            steps_before += attempt.lead.whole.steps
        return steady, stalls

    def total_flops(self, convention: str | None) -> float | None:
        """Each attempt is priced as it was recorded, since the model may have changed."""
        if convention is None:
            return None
        total_flops: float = 0
        for attempt, counts, work in zip(self.all, self.counts, self.works, strict=True):
            if counts or work:
                counted = counted_work(attempt.basis, counts, work)
                flops = counted.ledger.flops(convention, counted.counts)
                if flops is None:
                    return None
                total_flops += flops
        return total_flops


def run_from_record(
    record: Record,
    *,
    convention: str | None = None,
    seq_len: int | None = None,
    rebase: Callable[[TrainingBasis, int], TrainingBasis] | None = None,
    evidence: AttachedEvidence | None = None,
) -> Run:
    """The record's run. `rebase` replaces what it says of the model, the peak or the layout."""
    attempts = _RecordAttempts(_read_attempts(record, rebase), seq_len)
    last, steady = attempts.last, attempts.steady
    steady_intervals, stalls = attempts.steady_and_stalls()
    run = _steady_run(attempts, steady_intervals, convention)
    check = count_check(total_audit(attempt.lead.whole.audit for attempt in attempts.all))
    slow_ranks = find_stragglers(last, run.mfu)
    slowdown = pace.find_slowdown(steady_intervals)

    findings: list[Finding] = []
    if run.mfu_range and run.flops.bounds and run.flops.bounds[1]:
        findings.append(estimate_finding(run.flops.bounds[1] - 1, check, last.basis))
    findings += record.findings
    for attempt in attempts.all:
        findings += attempt.findings
    if seq_len and all(SEQUENCES in attempt.total_counts() for attempt in attempts.stepped):
        findings.append(_SEQ_LEN_UNUSED)
    unlike_attempts = len(attempts.stepped) - len(attempts.alike)
    findings += record_findings(run, steady, last, attempts.has_work, unlike_attempts)
    findings += rank_findings(last, slow_ranks)
    if slowdown:
        findings.append(pace.slowdown_finding(slowdown, steady_intervals, run.mfu))
    findings += pace.stall_findings(stalls, steady)

    run = replace(
        run,
        findings=tuple(findings),
        stragglers=slow_ranks,
        equivalent_steps=_equivalent_steps(attempts.all),
        totals=_totals(attempts, run),
        world=World(world_size=last.world_size, missing_ranks=tuple(last.missing_ranks)),
        recorded=RecordDetails(
            record=record.source,
            data_wait_s=steady.data_s / steady.steps if steady.steps else None,
            slowdown_step=slowdown.step if slowdown else None,
            layout=_layout(last),
            telemetry=telemetry.mean_telemetry(last.ranks),
            profiles=record.profiles,
            rank_steps=tuple(_rank_steps(last)),
            components=_components(attempts),
            count_check=check,
        ),
    )
    return _with_evidence(run, evidence or AttachedEvidence(), last, steady_intervals)


def _read_attempts(
    record: Record, rebase: Callable[[TrainingBasis, int], TrainingBasis] | None
) -> list[JobAttempt]:
    attempts = [attempt for read in record.attempts if (attempt := combine_ranks(read()))]
    if not attempts:
        raise InputError(f"{record.source} holds no complete record yet. Try again after a step.")
    if rebase:
        for attempt in attempts:
            attempt.basis = rebase(attempt.basis, attempt.world_size)
    return attempts


def _steady_run(
    attempts: _RecordAttempts,
    steady_intervals: Sequence[pace.NumberedInterval],
    convention: str | None,
) -> Run:
    """The work, time and hardware of the steady steps."""
    last, steady = attempts.last, attempts.steady
    all_work = sum_work_by_component(attempts.works)
    if steady.steps:
        # Only the measures that every step has, so that the totals and the rate share a convention.
        steady_counts = attempts.with_lengths(steady.counts)
        counts = {name: n for name, n in steady_counts.items() if name in attempts.all_counts}
        counted = counted_work(last.basis, counts, steady.work, last.components)
    else:
        counted = counted_work(last.basis, attempts.all_counts, all_work, last.components)

    peak = observed_peak(last.basis, steady.work or all_work)
    if peak:
        peak = peak_for_ledger(peak, counted.ledger, counted.counts)
    if not (attempts.has_work and counted.ledger.conventions()):
        convention = None
    flops = count_flops(counted.ledger, counted.counts, convention, counted.repeated)
    flops = replace(flops, optimizer_flops=total_work(steady.work.values()).optimizer_flops)
    if flops.convention in ("exact", "unmasked"):
        flops = replace(flops, bounds=counted.bounds(flops.model_flops or 0))

    speed = Speed.of(counted.counts, steady.step_s, steady.steps, last.num_devices)
    pieces = [(work_size(each) or each.steps, each.step_s) for _, each in steady_intervals]
    return Run(
        model=counted.ledger,
        flops=flops,
        device_s=steady.step_s * last.num_devices,
        hardware=Hardware.with_peak(peak, last.num_devices),
        speed=replace(speed, micro_batch=_micro_batch_size(last), noise=noise.of(pieces)),
        speed_source="record",
        setup=_setup(last, counted.ledger),
    )


def _setup(attempt: JobAttempt, ledger: Ledger) -> JobSetup:
    basis = attempt.basis
    if basis.framework == "jax":
        return JobSetup(framework=basis.framework)  # The compiler lays a program out.
    # A meter that has no module to watch cannot tell a step's micro-batches apart.
    micro_batch = _micro_batch_size(attempt) if basis.framework or basis.observed else None
    return JobSetup(
        tp=basis.tp,
        pp=basis.pp,
        cp=basis.cp,
        ep=basis.ep,
        zero=basis.zero,
        micro_batch=max(1, round(micro_batch)) if micro_batch else None,
        recompute=ledger.recompute if ledger.recompute in ("none", "selective", "full") else None,
        framework=basis.framework,
    )


def _totals(attempts: _RecordAttempts, run: Run) -> RunTotals:
    flops = attempts.total_flops(run.flops.convention)
    gaps_s = _gaps_before(attempts.all)
    wall_s = sum(attempt.wall_s for attempt in attempts.all) + sum(gaps_s)
    sustained_mfu = None
    peak_flops_per_s = run.hardware.peak_flops_per_s
    if peak_flops_per_s and not (run.mfu is None and run.mfu_range):
        device_s = sum(
            (attempt.wall_s + gap_s) * _devices_like_last(attempt, attempts.last, peak_flops_per_s)
            for attempt, gap_s in zip(attempts.all, gaps_s, strict=True)
        )
        sustained_mfu = utilization(flops, device_s, peak_flops_per_s)
    points, pauses = record_timeline(attempts.all, run.mfu)
    tokens = attempts.all_counts.get(TOKENS)
    return RunTotals(
        sustained_mfu=sustained_mfu,
        total_steps=sum(attempt.lead.whole.steps for attempt in attempts.all),
        total_tokens=None if tokens is None else round(tokens),
        total_model_flops=None if flops is None else round(flops),
        wall_time_s=wall_s,
        steady_steps=attempts.steady.steps,
        steady_time_s=attempts.steady.step_s,
        attempts=len(attempts.all),
        lost_time=_lost_time(attempts.all, sum(gaps_s), wall_s, sustained_mfu),
        timeline=points,
        pauses=pauses,
    )


def _with_evidence(
    run: Run,
    evidence: AttachedEvidence,
    last: JobAttempt,
    steady_intervals: Sequence[pace.NumberedInterval],
) -> Run:
    """The record fills in what the profile and the counters lack, and is checked against them."""
    recorded = telemetry.recorded_counters(
        last, [interval for _, interval in steady_intervals], run.mfu
    )
    evidence = replace(evidence, counters=_either_counters(evidence.counters, recorded))
    findings = list(run.findings)
    if profile := evidence.profile:
        _check_same_job(profile, last, run.hardware.device)
        total_flops = run.totals.total_model_flops if run.totals else None
        if total_flops:
            findings += low_coverage_findings(profile, has_model=True)
        step_flops = (total_flops or 0) / last.num_devices / (run.equivalent_steps or 1)
        findings += mismatch_findings(
            profile, _expected_flops(run, step_flops * (profile.steps or 0)), "record"
        )
        findings += pace.slow_profile_findings(
            profile.window_s, profile.steps, run.speed.step_time_s
        )
        micro_batches = profile.micro_batches or _micro_batches_per_step(last)
        evidence = replace(evidence, profile=replace(profile, micro_batches=micro_batches))
    return replace(run, evidence=evidence, findings=tuple(findings))


def _either_counters(dumped: Counters | None, recorded: Counters | None) -> Counters | None:
    """A dump's readings come before the meter's. Its table of power is kept in either case."""
    if recorded is None or (dumped and dumped.uses):
        return dumped
    if dumped is None:
        return recorded
    return replace(recorded, measured={**recorded.measured, **dumped.measured})


def _check_same_job(profile: Profile, attempt: JobAttempt, device: str | None) -> None:
    if profile.world_size not in (
        1,
        attempt.world_size,
        attempt.num_devices,
        attempt.basis.devices,
    ):
        raise InputError(
            f"the record has {plural(attempt.world_size, 'rank')}, but the traces' job has "
            f"{profile.world_size}. Give the record and the traces of one job."
        )
    if profile.on_device and device == "cpu":
        raise InputError(
            "the record is from a CPU, but the traces are from a GPU. Give the record and the "
            "traces of one job."
        )


def _components(attempts: _RecordAttempts) -> tuple[ComponentShare, ...]:
    """Each component's FLOPs over all attempts, with its seconds on the lead."""
    shares: dict[tuple[str, str], ComponentShare] = {}
    for attempt, counts, work in zip(attempts.all, attempts.counts, attempts.works, strict=True):
        seconds, steps_s = seconds_without_warm_up(attempt)
        for share in component_shares(attempt.basis, counts, work, seconds, steps_s):
            if earlier := shares.get((share.name, share.role)):
                flops = earlier.model_flops + share.model_flops
                share = replace(share, model_flops=flops, seconds=earlier.seconds + share.seconds)
            shares[share.name, share.role] = share
    return tuple(shares.values())


def _equivalent_steps(attempts: list[JobAttempt]) -> float:
    """The run's work, in steps of the size of those that were profiled."""
    whole = merge_intervals([attempt.lead.whole for attempt in attempts])
    profiled = merge_intervals(
        [each for attempt in attempts for each in attempt.lead_log.intervals if each.profiled]
    )
    if work_size(whole) and work_size(profiled):
        return work_size(whole) / work_size(profiled) * profiled.steps
    return whole.steps


def _expected_flops(run: Run, flops: float) -> ExpectedFlops:
    """What a trace should show for `flops` of model FLOPs.

    Padding adds to the weights' work in proportion, and to attention's by the square.
    """
    real_share = 1 - (run.speed.padding_share or 0) or 1
    least = most = flops
    if run.mfu:
        least = flops * run.mfu_by_convention.get("exact", run.mfu) / run.mfu
        most = flops * run.mfu_by_convention.get("unmasked", run.mfu) / run.mfu
    padded_attention = 2 * (most - least) * (1 / real_share**2 - 1 / real_share)
    return ExpectedFlops(least, most / real_share + padded_attention)


def _micro_batches_per_step(attempt: JobAttempt) -> int | None:
    steady = attempt.lead.steady
    return round(steady.micro_batches / (steady.steps or 1)) or None


def _layout(attempt: JobAttempt) -> dict[str, int]:
    basis = attempt.basis
    dp = attempt.world_size // (basis.tp * basis.pp * basis.cp)
    return {"dp": dp, "tp": basis.tp, "pp": basis.pp, "cp": basis.cp, "ep": basis.ep}


def _same_job(attempt: JobAttempt, last: JobAttempt) -> bool:
    return _job_identity(attempt) == _job_identity(last)


def _job_identity(attempt: JobAttempt) -> object:
    ledger, peak = with_given_convention(attempt.basis.ledger), attempt.basis.peak
    return attempt.num_devices, ledger.terms, ledger.params, peak and (peak.device, peak.dtype)


def _devices_like_last(attempt: JobAttempt, last: JobAttempt, last_flops_per_s: float) -> float:
    """How many of the last attempt's devices have the peak of all of this attempt's.

    An attempt that died before its first step never learned its own peak.
    """
    peak = attempt.basis.peak
    if peak is None or _same_job(attempt, last):
        return last.num_devices
    return attempt.num_devices * peak.flops_per_s / last_flops_per_s


def _rank_steps(attempt: JobAttempt) -> Iterator[RankStep]:
    """How each rank spends a steady step, if there are several ranks."""
    for rank in attempt.ranks:
        steady = rank.steady
        if steady.steps and len(attempt.ranks) > 1:
            yield RankStep(
                rank=rank.number,
                work_s=max(0.0, steady.step_s - steady.blocked_s - steady.data_s) / steady.steps,
                data_s=steady.data_s / steady.steps,
                wait_s=steady.blocked_s / steady.steps,
            )


def _micro_batch_size(attempt: JobAttempt) -> float | None:
    if attempt.basis.framework == "jax":
        return None  # A call may hold any number of them.
    whole = merge_intervals(attempt.lead_log.intervals)
    sequences = whole.counts.get(SEQUENCES)
    return sequences / whole.micro_batches if sequences and whole.micro_batches else None


def _gaps_before(attempts: list[JobAttempt]) -> list[float]:
    """The time before each attempt in which none was running."""
    ends = [attempts[0].lead_log.started, *(a.lead_log.started + a.wall_s for a in attempts)]
    return [max(0.0, a.lead_log.started - end) for a, end in zip(attempts, ends, strict=False)]


def _lost_time(
    attempts: list[JobAttempt], restarts_s: float, wall_s: float, sustained: float | None
) -> tuple[LostTime, ...]:
    """The wall time that went to something other than steps at the steady pace."""
    seconds = defaultdict(float, restart=restarts_s)
    for attempt in attempts:
        warm_up, steady, stalls, other, observed = map(merge_intervals, attempt.lead_intervals)
        seconds["data"] += steady.data_s
        slow_parts = {"warm-up": warm_up, "stall": stalls, "profiler": other, "meter": observed}
        if steady.steps:
            for name, part in slow_parts.items():
                seconds[name] += pace.excess_s(part, steady)
                # A loader is starting during warm-up, so all of that wait is warm-up's.
                seconds[name if part is warm_up else "data"] += pace.usual_data_s(part, steady)
        whole = merge_intervals([steady, *slow_parts.values()])
        for name, time_s in whole.phases.items():
            seconds[name] += time_s
        seconds["shutdown"] += max(0.0, attempt.wall_s - whole.step_s - sum(whole.phases.values()))
    return lost_time(seconds, wall_s, sustained)
