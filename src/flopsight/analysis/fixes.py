"""What to fix first: the parts of the waterfall as findings, by what each could return."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.analysis.waterfall import Waterfall
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.core.quantities import clipped, duration, percent, plural, points, shapes, speed
from flopsight.core.rank_names import named
from flopsight.reports.results.breakdown import Bubble, Fix, Straggler
from flopsight.reports.waterfall_parts import (
    BELOW_PEAK,
    BUBBLE,
    COMM,
    COPIES,
    DATA,
    GENERATION,
    LAUNCH,
    MEMORY,
    MODEL,
    OPTIMIZER,
    OTHER_IDLE,
    OUTSIDE,
    PADDING,
    RECOMPUTE,
    SYNC,
    UNEXPLAINED,
    WAIT,
    WORDS,
)
from flopsight.sources.profiler.profile import Call, Profile, Spent

_LEAST_SHARE = 0.05
# No kernel can be made free. A better one is taken to save half of what this one loses.
_KERNEL_CREDIT = 0.5
_SHOWN = 80
_OUTSIDE = {
    "checkpoint": (Code.CHECKPOINT_TIME, "Checkpoints", "Save asynchronously, or less often."),
    "evaluation": (
        Code.EVALUATION_TIME,
        "Evaluation passes",
        "Evaluate less, or on other devices.",
    ),
    "stall": (Code.STALL, "Unexplained stalls", "Look at the job's log near its slowest steps."),
    "between-steps": (
        Code.BETWEEN_STEPS,
        "Gaps between the steps that the log times",
        "Look at what the framework's timer leaves out: often data, logging or saving. If a "
        "table's steps are not those of training, name the right column with --columns.",
    ),
    "restart": (Code.RESTART_TIME, "Gaps between starts", "Restart automatically, on spare nodes."),
}
_OVERLAP = {
    "all-reduce": "Reduce gradients in buckets during the backward pass, and once for all "
    "micro-batches (no_sync). Keep tensor parallelism inside a node.",
    "all-to-all": "Overlap it with another micro-batch, or keep the experts on fewer nodes.",
    SEND_RECV: "If these are a pipeline's stages, give --pp to see the bubble.",
    "": "Prefetch it behind compute, shard over fewer nodes, or give each rank a larger batch.",
}


class Loss(NamedTuple):
    """With no `message`, the record's own finding of this code says it."""

    code: Code
    seconds: float
    message: str = ""
    action: str = ""


class Ranking(NamedTuple):
    """`findings` are all of them, with those of the fixes in front."""

    fixes: tuple[Fix, ...]
    findings: list[Finding]


def ranked(
    fall: Waterfall,
    profile: Profile | None,
    stragglers: Sequence[Straggler],
    bubble: Bubble | None,
    findings: Sequence[Finding],
    sustained: bool,
) -> Ranking:
    seconds, window_s = fall.seconds, fall.window_s
    steps_s = window_s - sum(seconds[name] for name in OUTSIDE if name != "data")
    losses = list(_of_any(fall, steps_s, stragglers))
    if profile and steps_s > 0 and not profile.blind:
        losses += _of_traces(fall, steps_s, profile, bubble)
    rest = {finding.code: finding for finding in findings}
    if Code.STALL in rest:
        losses.append(Loss(Code.STALL, seconds["stall"]))
    # Of two losses with one code, the later has more evidence: a trace's, or a record's.
    kept = {
        loss.code: loss
        for loss in losses
        if (loss.seconds > _LEAST_SHARE * steps_s if loss.message else loss.code in rest)
    }
    fixes, first = [], []
    for code, time_s, message, action in sorted(kept.values(), key=lambda loss: -loss.seconds):
        mfu, left_s = seconds[MODEL] / window_s, window_s - time_s
        gain = mfu * time_s / left_s if mfu and left_s > 0 else None
        fixes.append(Fix(code=str(code), seconds=time_s, mfu_gain=gain))
        finding = code.warning(message, action) if message else rest[code]
        states_its_cost = code is Code.STRAGGLER and not message
        if gain and not states_its_cost:
            worth = points(gain).replace("MFU", "sustained MFU" if sustained else "MFU")
            finding = replace(finding, message=f"{finding.message} Worth {worth}.")
        first.append(finding)
    return Ranking(tuple(fixes), first + [each for each in findings if each.code not in kept])


def _of_any(fall: Waterfall, steps_s: float, stragglers: Sequence[Straggler]) -> Iterator[Loss]:
    """Start-up and compilation are no fixes: they shrink by themselves as a run gets longer."""
    seconds = fall.seconds
    for name, (code, what, action) in _OUTSIDE.items():
        share = percent(seconds[name] / fall.window_s)
        said = f"{what} take {duration(seconds[name])}, {share} of the wall time."
        yield Loss(code, seconds[name], said, action)
    yield Loss(
        Code.GENERATION_TIME,
        seconds[GENERATION] * _KERNEL_CREDIT,
        f"Generation takes {percent(seconds[GENERATION] / (steps_s or 1))} of a step beyond "
        "its arithmetic. Decoding reads all the weights for each token.",
        "Generate more sequences at once, or with an inference engine such as vLLM.",
    )
    yield Loss(
        Code.OPTIMIZER_MATMULS,
        seconds[OPTIMIZER] * _KERNEL_CREDIT,
        f"Some {percent(seconds[OPTIMIZER] / (steps_s or 1))} of a step is the optimizer's "
        "own matmuls. They count in HFU, and not in MFU.",
        "Use a larger batch for each step, or divide the optimizer's work among the ranks.",
    )
    yield Loss(Code.DATA_WAIT, seconds["data"])
    yield Loss(Code.PADDING, seconds[PADDING])
    yield Loss(Code.STRAGGLER, stragglers[0].share * steps_s if stragglers else 0)
    yield Loss(
        Code.RECOMPUTE,
        seconds[RECOMPUTE],
        f"{percent(seconds[RECOMPUTE] / (steps_s or 1))} of a step is work that is done "
        "again, as activation checkpointing does it.",
        "If memory allows, checkpoint fewer layers, or only what is cheap to run again.",
    )


def _of_traces(
    fall: Waterfall, steps_s: float, profile: Profile, bubble: Bubble | None
) -> Iterator[Loss]:
    seconds = fall.seconds.copy()
    device = "device" if profile.on_device else "training thread"
    sends = any(each.name == SEND_RECV and each.exposed_s for each in profile.collectives)
    maybe_stages = f" {_OVERLAP[SEND_RECV]}" * (sends and not bubble)

    def share(time_s: float, part: str = "") -> str:
        less = part and seconds[part] < fall.seconds[part]
        return f"{percent(time_s / steps_s)} of the time" + ", the slow rank aside" * bool(less)

    if profile.stragglers:
        worst, *others = profile.stragglers
        cost = worst.share * steps_s
        also = f" Slow too: {named([each.rank for each in others]).lower()}." * bool(others)
        action = "Look at that rank's data, clocks and host. If it is the node, swap it."
        if (profile.steps or 0) < 2:
            also += " With one step, its profiler may just have started later."
            action = "Profile several steps. If it stays so, look at that rank's data and clocks."
        yield Loss(
            Code.STRAGGLER,
            cost,
            f"Rank {worst.rank} comes late to its collectives, and keeps the others waiting for "
            f"{duration(worst.delay_s)} a step, {share(cost)}. Its largest excess over them is "
            f"'{WORDS[profile.slow_part or UNEXPLAINED]}'.{also}",
            action + maybe_stages,
        )
        # The others' wait and its own delay are that one fault.
        own = cost * len(profile.stragglers) / len(profile.ranks)
        seconds[profile.slow_part or UNEXPLAINED] -= own
        seconds[WAIT] = max(0.0, seconds[WAIT] - cost + own)
    yield Loss(
        Code.DATA_WAIT,
        seconds[DATA],
        f"The {device} is idle for {share(seconds[DATA], DATA)} while the DataLoader fetches.",
        "Add loader workers or prefetching, or tokenise ahead of time.",
    )
    busy_s = sum(rank.compute_s for rank in profile.ranks) / len(profile.ranks)
    kernels = profile.kernels or 1
    yield Loss(
        Code.LAUNCH_BOUND,
        seconds[LAUNCH],
        f"The {device} is idle for {share(seconds[LAUNCH], LAUNCH)}, "
        + (
            "before the host has launched the next kernel" * profile.on_device
            or "outside operators"
        )
        + f". There are {plural(round(profile.kernels), 'kernel')}, of "
        f"{duration(busy_s / kernels)} on average. The profiler adds to this.",
        "Use a larger batch, torch.compile or CUDA graphs, and move Python work out of the step."
        if profile.on_device
        else "Move Python work out of the step. Saving, and loaders other than torch's, are here.",
    )
    yield Loss(
        Code.KERNEL_GAPS,
        seconds[OTHER_IDLE] * _KERNEL_CREDIT,
        f"The device shows no kernel for {share(seconds[OTHER_IDLE])}, and no late launch "
        f"explains it. That is {duration(profile.seconds.get(OTHER_IDLE, 0) / kernels)} "
        "for each kernel.",
        "A few microseconds is the cost of starting one, so fuse kernels. More means that another "
        "process shares the device, or that the profiler missed kernels, as it may in a graph.",
    )
    yield Loss(
        Code.HOST_SYNC,
        seconds[SYNC],
        f"The device runs dry for {share(seconds[SYNC], SYNC)} because the host waited "
        f"for it, longest in {profile.synchroniser}.",
        "Keep .item(), .cpu(), printing and branches on tensors out of the step.",
    )
    if bubble:
        theory = ""
        if bubble.theory_share is not None:
            theory = (
                f" {bubble.stages} equal stages with {bubble.micro_batches} micro-batches idle "
                f"{percent(bubble.theory_share)} in theory."
            )
        yield Loss(
            Code.PIPELINE_BUBBLE,
            seconds[BUBBLE],
            f"A stage waits for its neighbours for {share(seconds[BUBBLE])}.{theory}",
            "Use more micro-batches or an interleaved schedule. Above the theory, balance stages.",
        )
    if profile.collectives:
        transfer = sum(seconds[name] for name in COMM.values())
        top = max(profile.collectives, key=lambda each: seconds[COMM[each.name]])
        waiting = seconds[WAIT]
        yield Loss(
            Code.EXPOSED_COMMUNICATION,
            transfer,
            f"Communication that no compute hides takes {share(transfer)}. The most is "
            f"{top.name}: {plural(round(top.calls), 'call')}, of which "
            f"{percent(1 - top.exposed_s / (top.seconds or 1))} is hidden.",
            _OVERLAP.get(top.name, _OVERLAP[""]),
        )
        yield Loss(
            Code.UNEVEN_RANKS,
            waiting * (waiting > 2 * _LEAST_SHARE * steps_s),
            f"Ranks wait for each other for {share(waiting, WAIT)}. They "
            "take turns to be late, or their profilers did not start together.",
            "Balance the batches by their tokens, and look for pauses such as garbage collection."
            + maybe_stages,
        )
    yield from _of_kernels(seconds, steps_s, profile)


def _of_kernels(seconds: dict[str, float], steps_s: float, profile: Profile) -> Iterator[Loss]:
    def costliest(*names: str) -> list[tuple[Call, Spent]]:
        found = [item for item in profile.operators.items() if item[0].part in names]
        return sorted(found, key=lambda item: -item[1].seconds)

    bound = sum(seconds[name] for name in MEMORY.values())
    for call, spent in costliest(*MEMORY.values())[:1]:
        yield Loss(
            Code.MEMORY_BOUND,
            bound * _KERNEL_CREDIT,
            f"Kernels that only move memory take {percent(bound / steps_s)} of the time. The "
            f"costliest is {_described(call, spent)}.",
            "They are compiled already, so use a larger batch or hand-fused kernels."
            if re.search("Compiled|triton_", call.name + spent.kernel)
            else "Fuse them: torch.compile, fused norms and losses, and a fused optimizer.",
        )
    for call, spent in costliest(COPIES)[:1]:
        yield Loss(
            Code.COPIES,
            seconds[COPIES],
            f"Copies that no compute hides take {percent(seconds[COPIES] / steps_s)} of the "
            f"time. The costliest is {_described(call, spent)}.",
            "Pin host memory, and copy with non_blocking=True on another stream.",
        )
    for group, name in BELOW_PEAK.items():
        priced = [item for item in costliest(group) if item[0].flops]
        best = max((call.flops * n / time_s for call, (n, time_s, _) in priced), default=1)
        lost = {call: time_s - call.flops * n / best for call, (n, time_s, _) in priced}
        priced.sort(key=lambda item: -lost[item[0]] - item[1].seconds * 1e-3)
        time_s = seconds[name]
        if not profile.on_device:
            # A CPU's peak is that of one ideal matmul, so the job's own best is the fairer mark.
            time_s = min(time_s, sum(lost.values()) / profile.window_s * steps_s)
        for call, spent in (priced or costliest(group))[:1]:
            yield Loss(
                Code.SLOW_MATMUL if group == "matmul" else Code.SLOW_ATTENTION,
                time_s * _KERNEL_CREDIT,
                f"{group.capitalize()} kernels lose {percent(seconds[name] / steps_s)} of the time "
                f"by running below their ceiling. The most is lost in {_described(call, spent)}.",
                "Use 16 bits, a larger micro-batch, and sizes that are multiples of 128."
                if group == "matmul"
                else "Use the newest attention kernel for this device, and longer sequences.",
            )


def _described(call: Call, spent: Spent) -> str:
    said = [f"{clipped(call.name, _SHOWN)} {shapes(call.shapes)}".strip()]
    said += [f"at {speed(call.flops * spent.calls / spent.seconds)}"] if call.flops else []
    said += [f"(kernel {clipped(spent.kernel, _SHOWN)})"] if spent.kernel != call.name else []
    return " ".join(said)
