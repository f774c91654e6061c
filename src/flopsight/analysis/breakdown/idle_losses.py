"""The losses in which the device runs nothing: data, long gaps, launches and synchronisation."""

import re
from collections.abc import Iterator

from flopsight.analysis.breakdown.losses import RECOVERABLE_SHARE, TimeLoss, TracedJob, alternatives
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, plural, shorten_name
from flopsight.reports.results.breakdown import IdleGap
from flopsight.reports.waterfall_parts import DATA, LAUNCH, OTHER_IDLE, SYNC
from flopsight.sources.profiler.profile import Profile, Trait

_MOST_NAMED_GAPS = 3
_LONGEST_NAME = 80
_ADVICE_BY_CALL = {
    r"_dynamo/(convert_frame|output_graph)|compile_inner|XlaCompile|(?i:autotun)": "The job "
    "compiles here. Profile after the warm-up. If it goes on, find the shapes that keep changing.",
    r"^(cuda|hip|cu)\w*(LaunchKernel|ModuleLoad|LibraryLoad)": "A kernel's first launch loads its "
    "code. Profile after a few steps of warm-up.",
    r"^(cuda|hip|cu)(Malloc|Free|HostAlloc|Mem(Create|Map|Alloc))": "The allocator calls the "
    "driver. Leave out empty_cache(), and set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    r"function collect>|Python GC": "Turn the garbage collector off, and run it now and then.",
    r"serialization\.py|(?i:save_checkpoint)": "Save asynchronously, or less often.",
}


def idle_losses(job: TracedJob) -> Iterator[TimeLoss]:
    profile = job.profile
    yield TimeLoss(
        Code.DATA_WAIT,
        [DATA],
        job.own_s(DATA),
        f"The {_worker(job)} is idle for {job.size(DATA)} while the DataLoader fetches.",
        "Add loader workers or prefetching, or prepare the data ahead of time.",
    )
    late_gaps = [gap for gap in profile.idle_gaps if gap.in_window and gap.part == LAUNCH]
    late_s = profile.seconds.get(LAUNCH, 0) + profile.seconds.get(SYNC, 0)
    long_gaps_s = profile.long_gaps_s
    if profile.stragglers and profile.slow_part in (LAUNCH, SYNC):
        # The slow rank's gaps are its own finding's.
        delay_s = profile.stragglers[0].share * profile.window_s / len(profile.ranks)
        late_s, long_gaps_s = late_s - delay_s, long_gaps_s - delay_s
    if late_gaps and 2 * long_gaps_s > late_s:
        # A host that is ahead by a few kernels would come to such a gap just the same.
        yield _long_gaps(job, late_gaps)
    else:
        yield _launch_bound(job)
        yield _host_sync(job)
    yield _kernel_gaps(job)


def _worker(job: TracedJob) -> str:
    return "device" if job.profile.on_device else "training thread"


def _long_gaps(job: TracedJob, gaps: list[IdleGap]) -> TimeLoss:
    longest = gaps[0]
    message = (
        f"The {_worker(job)} is idle for {job.size(LAUNCH, SYNC)}, most of it in a few long gaps. "
        f"The longest lasts {_place(longest, job.profile)}, {_host_activity(longest)}."
    )
    other_hosts = dict.fromkeys(
        gap.host for gap in gaps if gap.host != longest.host and 4 * gap.seconds > longest.seconds
    )
    if names := [_short(host) for host in other_hosts if host][: _MOST_NAMED_GAPS - 1]:
        message += f" Others are in {' and '.join(names)}."
    action = _gap_advice(longest)
    if job.profile.window != "steps":
        action += " If it is start-up, leave it out with --time-range."
    return TimeLoss(Code.IDLE_GAP, [LAUNCH, SYNC], job.own_s(LAUNCH, SYNC), message, action)


def _gap_advice(gap: IdleGap) -> str:
    if not gap.stack:
        return "To see what the host does then, record Python's stack or mark the code with ranges."
    for pattern, advice in _ADVICE_BY_CALL.items():
        if any(re.search(pattern, call) for call in gap.stack):
            return advice
    return "Make that call faster, or run it less often or on another thread."


def _launch_bound(job: TracedJob) -> TimeLoss:
    profile = job.profile
    busy_s = sum(rank.compute_s for rank in profile.ranks) / len(profile.ranks)
    kernels = (
        f"There are {plural(round(profile.kernel_count), 'kernel')}, of "
        f"{duration(busy_s / (profile.kernel_count or 1))} on average. The profiler adds to this."
    )
    idle = f"is idle for {job.size(LAUNCH)}"
    if not profile.on_device:
        return TimeLoss(
            Code.LAUNCH_BOUND,
            [LAUNCH],
            job.own_s(LAUNCH),
            f"The training thread {idle}, outside operators. {kernels}",
            "Move Python work out of the step. This time includes saving, and any loader but "
            "torch's.",
        )
    message = f"The device {idle}, before the host has launched the next kernel. {kernels}"
    return TimeLoss(Code.LAUNCH_BOUND, [LAUNCH], job.own_s(LAUNCH), message, _launch_advice(job))


def _launch_advice(job: TracedJob) -> str:
    if job.has(Trait.GRAPHS):
        return (
            "Some work is replayed from graphs. Capture the rest, and move Python out of the step."
        )
    if job.has(Trait.XLA):
        return (
            "Let dispatch run ahead: read no result in a step, and put the whole step in one jit."
        )
    if job.profile.served:
        return "Let the server replay graphs: turn eager mode off, and capture this batch size."
    remedies = ["a larger micro-batch" if job.is_training else "a larger batch"]
    if not job.has(Trait.COMPILED):
        remedies.append("torch.compile")
    remedies.append("CUDA graphs")
    return f"Use {alternatives(remedies)}, and move Python work out of the step."


def _host_sync(job: TracedJob) -> TimeLoss:
    return TimeLoss(
        Code.HOST_SYNC,
        [SYNC],
        job.own_s(SYNC),
        f"The device is idle for {job.size(SYNC)} because the host waited for it, "
        f"longest in {job.profile.synchroniser}.",
        "Keep .item(), .cpu(), printing and branches on tensors out of the step.",
    )


def _kernel_gaps(job: TracedJob) -> TimeLoss:
    profile = job.profile
    idle_s, own_s = profile.seconds.get(OTHER_IDLE, 0), job.own_s(OTHER_IDLE)
    message = (
        f"The device shows no kernel for {job.size(OTHER_IDLE)}, and no late launch explains it."
    )
    gaps = [gap for gap in profile.idle_gaps if gap.in_window and gap.part == OTHER_IDLE]
    if gaps and 2 * profile.unseen_s > idle_s:
        message += f" Most is in long gaps while graphs run, such as {_place(gaps[0], profile)}."
        action = (
            "The profiler has probably missed kernels of the graphs. Profile with a newer CUDA, or "
            "with Nsight Systems."
        )
        return TimeLoss(Code.KERNEL_GAPS, [OTHER_IDLE], own_s, message, action, None)
    if gaps and 2 * sum(gap.seconds for gap in gaps) > idle_s * len(profile.ranks):
        message += f" The longest gap lasts {_place(gaps[0], profile)}, {_host_activity(gaps[0])}."
        action = "Look for another process on the device, or for an event that a stream waits on."
    else:
        message += f" That is {duration(idle_s / (profile.kernel_count or 1))} for each kernel."
        action = (
            "A few microseconds is the cost of starting one, so run fewer and larger kernels. More "
            "means that another process shares the device."
        )
    return TimeLoss(Code.KERNEL_GAPS, [OTHER_IDLE], own_s, message, action, RECOVERABLE_SHARE)


def edge_gap_findings(profile: Profile) -> Iterator[Finding]:
    """A note on the longest gap that was cut off the window."""
    gap = next((gap for gap in profile.idle_gaps if not gap.in_window), None)
    if gap is None:
        return
    message = (
        f"A gap at the edge of the trace is left out. It lasts {_place(gap, profile)}, "
        f"{_host_activity(gap)}."
    )
    if gap.part == OTHER_IDLE:
        message += " The device was probably still on work that was queued before the profile."
    yield Code.IDLE_GAP.info(message, "To include it, give a --time-range that holds it.")


def _place(gap: IdleGap, profile: Profile) -> str:
    rank = f" on rank {gap.rank}" if len(profile.ranks) > 1 else ""
    return f"{duration(gap.seconds)}, at {duration(gap.start_s)}{rank}"


def _host_activity(gap: IdleGap) -> str:
    if not gap.stack:
        return "with no call recorded on the host"
    outermost, innermost = _short(gap.stack[0]), _short(gap.stack[-1])
    inside = f", down to {innermost}" if len(gap.stack) > 1 else ""
    return f"with the host in {outermost}{inside}"


def _short(call: str) -> str:
    """A Python call's name ends in its function, so a long one loses its start."""
    if ".py(" in call and len(call) > _LONGEST_NAME:
        return f"...{call[3 - _LONGEST_NAME :]}"
    return shorten_name(call, _LONGEST_NAME)
