"""Profiler traces, read and scored with the options of `report`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.run import Run
from flopsight.analysis.runs.profile import ModelWork, run_from_profile
from flopsight.analysis.runs.profile_decode import is_decode, with_traced_bytes, without_guesses
from flopsight.api.given_speed_roofline import with_roofline
from flopsight.api.options.shared import MemoryKeywords
from flopsight.api.options.unused import refuse_options
from flopsight.api.report_options import ReportOptions, TraceOptions
from flopsight.api.trace_peak import bounded_by_device, trace_peak
from flopsight.api.trace_work import model_work
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import figures, plural
from flopsight.sources.profiler.profile import NO_KERNELS, Profile

# Steps are the same in number if they differ by less than this share of a step.
_SAME_STEPS_TOLERANCE = 0.05


def read_traces(
    paths: Sequence[Path], options: TraceOptions, stages: int | None, *, named_by_user: bool
) -> tuple[Profile | None, list[Finding]]:
    """One profile of all the traces. Those that a record brought along may turn out useless."""
    from flopsight.sources.profiler.kernel_names import KernelClassifier
    from flopsight.sources.profiler.read import TraceReadOptions, read_profile

    reading = TraceReadOptions(
        window=options.window,
        classes=KernelClassifier(options.kernels_file),
        jobs=options.jobs,
        dask=options.dask,
        executor=options.executor,
    )
    profile, findings = read_profile(paths, reading, stages, needed=named_by_user)
    if profile is None:
        return None, findings
    if profile.blind:
        profile = profile.without_kernel_times()
    if options.steps:
        profile = _with_given_steps(profile, options.steps)
    return replace(profile, micro_batches=options.micro_batches or profile.micro_batches), findings


def _with_given_steps(profile: Profile, given: int) -> Profile:
    """The user's count of the trace's steps, which may not contradict marks that are certain."""
    basis = profile.step_basis
    # The count may be that of the window's steps, or take in the warm-up that was left out.
    is_of_window = abs((profile.steps or 0) - given) <= _SAME_STEPS_TOLERANCE
    steps = given if is_of_window else given * basis.share_of_steps

    def agrees_with(count: float | None) -> bool:
        return count is not None and abs(count - steps) <= _SAME_STEPS_TOLERANCE

    if profile.steps and agrees_with(profile.steps):
        # A share of the kernels is only nearly that of the steps.
        steps = given if is_of_window else profile.steps
        if basis.is_marked:
            return replace(profile, steps=steps)
    if basis.is_marked and not (basis.is_guessed or agrees_with(basis.periods)):
        raise InputError(f"the trace marks {profile.steps:g} steps of its own. Leave out --steps.")
    findings = [finding for finding in profile.findings if finding.code != Code.STEPS_INFERRED]
    # A step may hold several periods, as micro-batches.
    found = profile.steps
    if found and not (
        agrees_with(basis.periods) or agrees_with(found / max(1, round(found / steps)))
    ):
        mismatch = Code.STEPS_INFERRED.warning(
            message=f"--steps is {given:,}, but the trace seems to hold "
            f"{figures(found / basis.share_of_steps)}. The step time follows --steps.",
            action="Correct --steps, or leave it out.",
        )
        findings.append(mismatch)
    stragglers = tuple(
        replace(each, delay_s=each.share * profile.window_s / steps) for each in profile.stragglers
    )
    return replace(
        profile,
        steps=steps,
        step_basis=basis._replace(usual_step_s=None),
        step_s=profile.step_s if agrees_with(found) else (),
        stragglers=stragglers,
        findings=tuple(findings),
    )


def _count_devices(profile: Profile, options: ReportOptions) -> int:
    """A batch is that of all devices, so it cannot be scored on some of them."""
    if options.num_devices:
        return options.num_devices
    least = max(profile.least_world_size or 0, options.tp or 0)
    is_batch_given = options.tokens or options.global_batch or options.workload.lengths
    if least > profile.world_size and is_batch_given:
        raise InputError(
            f"the profile has {plural(profile.world_size, 'device')} of a job with {least:,} or "
            "more, but does not give the total. Give --num-devices."
        )
    return max(profile.world_size, options.tp or 0)


def score_profile(
    profile: Profile, evidence: AttachedEvidence, options: ReportOptions, findings: list[Finding]
) -> Run:
    """The run of traces that come with no record or log."""
    num_devices = _count_devices(profile, options)
    profile = bounded_by_device(profile, options.hardware)
    peak, peak_findings, is_dtype_assumed = trace_peak(profile, options.hardware)
    if profile.cut and not profile.on_device and peak and peak.device not in (None, "cpu"):
        profile = replace(profile.without_kernel_times(), findings=(NO_KERNELS, *profile.findings))
    work = model_work(profile, options, num_devices)
    run = run_from_profile(
        profile,
        work,
        peak=None if profile.blind else peak,
        is_dtype_assumed=is_dtype_assumed,
        num_devices=num_devices,
        convention=options.convention,
        evidence=evidence,
        findings=[*findings, *peak_findings],
    )
    if is_decode(profile, run.model.phase):
        return _with_bandwidth(run, profile, work, options)
    message = (
        "{option} applies only to the memory traffic of decode, and the trace does not show "
        "decode. Leave it out."
    )
    refuse_options(options.given, MemoryKeywords.__annotations__, message)
    return run


def _with_bandwidth(run: Run, profile: Profile, work: ModelWork, options: ReportOptions) -> Run:
    """Decode with its MBU, from the bytes of the trace's own operators or else the model's."""
    peak = run.hardware.peak
    memory = options.memory.device_memory(peak, options.benchmarks, options.hardware.devices_file)
    if not (run.mfu and peak and memory):
        return run
    if run.model.origin == "trace":
        return with_traced_bytes(run, profile, memory)
    if not (work.ledger and work.workload):
        return run
    run = with_roofline(
        run,
        work.workload,
        storage=options.memory.storage(options.model, peak.dtype.split("+")[0], work.workload),
        memory=memory,
        ledger=options.model.with_bytes(work.ledger),
        given_tp=options.tp,
        given_batch=None,
    )
    return without_guesses(run)
