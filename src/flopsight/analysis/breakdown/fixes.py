"""What to fix first: the parts of the waterfall as findings, by the MFU that each could gain."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ATTENTION, MATMUL, SEND_RECV
from flopsight.core.quantities import duration, percent, plural, points, shapes, shorten_name, speed
from flopsight.core.rank_names import name_ranks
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
    PART_LABELS,
    RECOMPUTE,
    SYNC,
    UNEXPLAINED,
    WAIT,
)
from flopsight.sources.profiler.profile import OperatorTime, Profile, ProfiledOperator

# A loss is worth naming if it is over this share of the steps' time.
_LEAST_SHARE = 0.05
# No kernel can be made free. A better one is taken to save half of what this one loses.
_RECOVERABLE_SHARE = 0.5
_LONGEST_NAME = 80
# For each part of the time outside the steps: its code, what to call it, and the action.
_PAUSE_ADVICE = {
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
_OVERLAP_ADVICE = {
    "all-reduce": "Reduce gradients in buckets during the backward pass, and once for all "
    "micro-batches (no_sync). Keep tensor parallelism inside a node.",
    "all-to-all": "Overlap it with another micro-batch, or keep the experts on fewer nodes.",
    SEND_RECV: "If these are a pipeline's stages, give --pp to see the bubble.",
}
_SHARDING_ADVICE = (
    "Prefetch it behind compute, shard over fewer nodes, or give each rank a larger batch."
)
_SLOW_KERNEL_ADVICE = {
    MATMUL: (
        Code.SLOW_MATMUL,
        "Use 16 bits, a larger micro-batch, and sizes that are multiples of 128.",
    ),
    ATTENTION: (
        Code.SLOW_ATTENTION,
        "Use the newest attention kernel for this device, and longer sequences.",
    ),
}


class _TimeLoss(NamedTuple):
    """Time that one fix could save. With no `message`, the run's finding of that code tells it."""

    code: Code
    seconds: float
    message: str = ""
    action: str = ""


def rank_fixes(
    waterfall: Waterfall,
    profile: Profile | None,
    stragglers: Sequence[Straggler],
    bubble: Bubble | None,
    findings: Sequence[Finding],
    is_of_wall_time: bool,
) -> tuple[tuple[Fix, ...], list[Finding]]:
    """The fixes, the most valuable first, and all the findings, with those of fixes in front."""
    seconds, window_s = waterfall.seconds, waterfall.window_s
    steps_s = window_s - sum(seconds[name] for name in OUTSIDE if name != "data")
    losses = list(_run_losses(waterfall, steps_s, stragglers))
    if profile and steps_s > 0 and not profile.blind:
        losses += _TraceLosses(waterfall, steps_s, profile, bubble).all()
    losses.append(_TimeLoss(Code.STALL, seconds["stall"]))

    known_findings = {finding.code: finding for finding in findings}
    # Of two losses with one code, the later has more evidence: a trace's, or a record's.
    worth_naming = {
        loss.code: loss
        for loss in losses
        if (loss.seconds > _LEAST_SHARE * steps_s if loss.message else loss.code in known_findings)
    }
    mfu = seconds[MODEL] / window_s
    fixes, fix_findings = [], []
    for code, lost_s, message, action in sorted(worth_naming.values(), key=lambda x: -x.seconds):
        gain = mfu * lost_s / (window_s - lost_s) if mfu and window_s > lost_s else None
        fixes.append(Fix(code=str(code), seconds=lost_s, mfu_gain=gain))
        finding = code.warning(message, action) if message else known_findings[code]
        states_its_cost = code is Code.STRAGGLER and not message
        if gain and not states_its_cost:
            worth = points(gain).replace("MFU", "sustained MFU" if is_of_wall_time else "MFU")
            finding = replace(finding, message=f"{finding.message} Worth {worth}.")
        fix_findings.append(finding)
    return tuple(fixes), fix_findings + [f for f in findings if f.code not in worth_naming]


def _run_losses(
    waterfall: Waterfall, steps_s: float, stragglers: Sequence[Straggler]
) -> Iterator[_TimeLoss]:
    """The losses that show without a trace.

    Start-up and compilation are not among them: they shrink by themselves as a run gets longer.
    """
    seconds = waterfall.seconds

    def step_share(part: str) -> str:
        return percent(seconds[part] / (steps_s or 1))

    for name, (code, what, action) in _PAUSE_ADVICE.items():
        share = percent(seconds[name] / waterfall.window_s)
        message = f"{what} take {duration(seconds[name])}, {share} of the wall time."
        yield _TimeLoss(code, seconds[name], message, action)
    yield _TimeLoss(
        Code.GENERATION_TIME,
        seconds[GENERATION] * _RECOVERABLE_SHARE,
        f"Generation takes {step_share(GENERATION)} of a step beyond its arithmetic. Decoding "
        "reads all the weights for each token.",
        "Generate more sequences at once, or with an inference engine such as vLLM.",
    )
    yield _TimeLoss(
        Code.OPTIMIZER_MATMULS,
        seconds[OPTIMIZER] * _RECOVERABLE_SHARE,
        f"Some {step_share(OPTIMIZER)} of a step is the optimizer's own matmuls. They count in "
        "HFU, and not in MFU.",
        "Use a larger batch for each step, or divide the optimizer's work among the ranks.",
    )
    yield _TimeLoss(Code.DATA_WAIT, seconds["data"])
    yield _TimeLoss(Code.PADDING, seconds[PADDING])
    yield _TimeLoss(Code.STRAGGLER, stragglers[0].share * steps_s if stragglers else 0)
    yield _TimeLoss(
        Code.RECOMPUTE,
        seconds[RECOMPUTE],
        f"{step_share(RECOMPUTE)} of a step is work that is done again, as activation "
        "checkpointing does it.",
        "If memory allows, checkpoint fewer layers, or only what is cheap to run again.",
    )


class _TraceLosses:
    """The losses inside a step, which only a trace shows.

    A straggler's own delay and the others' wait for it are one fault. `seconds` are the
    waterfall's parts without them, so that no other loss counts that time again.
    """

    def __init__(
        self, waterfall: Waterfall, steps_s: float, profile: Profile, bubble: Bubble | None
    ) -> None:
        self.waterfall = waterfall
        self.steps_s = steps_s
        self.profile = profile
        self.bubble = bubble
        self.seconds = waterfall.seconds.copy()
        self.straggler_s = 0.0
        if profile.stragglers:
            self.straggler_s = profile.stragglers[0].share * steps_s
            delay_s = self.straggler_s * len(profile.stragglers) / len(profile.ranks)
            self.seconds[profile.slow_part or UNEXPLAINED] -= delay_s
            self.seconds[WAIT] = max(0.0, self.seconds[WAIT] - self.straggler_s + delay_s)

    def all(self) -> Iterator[_TimeLoss]:
        if self.profile.stragglers:
            yield self._straggler()
        yield from self._idle_time()
        if self.bubble:
            yield self._pipeline_bubble(self.bubble)
        if self.profile.collectives:
            yield from self._communication()
        yield from self._memory_traffic()
        for group in BELOW_PEAK:
            yield from self._slow_kernels(group)

    def _share(self, time_s: float) -> str:
        return f"{percent(time_s / self.steps_s)} of the time"

    def _share_without_straggler(self, part: str) -> str:
        share = self._share(self.seconds[part])
        is_reduced = self.seconds[part] < self.waterfall.seconds[part]
        return f"{share}, the slow rank aside" if is_reduced else share

    def _with_pipeline_hint(self, action: str) -> str:
        """Ranks that wait to send and receive may be the stages of an undeclared pipeline."""
        sends = any(each.name == SEND_RECV and each.exposed_s for each in self.profile.collectives)
        return f"{action} {_OVERLAP_ADVICE[SEND_RECV]}" if sends and not self.bubble else action

    def _costliest(self, *parts: str) -> list[tuple[ProfiledOperator, OperatorTime]]:
        operators = [item for item in self.profile.operators.items() if item[0].part in parts]
        return sorted(operators, key=lambda item: -item[1].seconds)

    def _straggler(self) -> _TimeLoss:
        worst, *others = self.profile.stragglers
        message = (
            f"Rank {worst.rank} comes late to its collectives, and keeps the others waiting for "
            f"{duration(worst.delay_s)} a step, {self._share(self.straggler_s)}. Its largest "
            f"excess over them is '{PART_LABELS[self.profile.slow_part or UNEXPLAINED]}'."
        )
        if others:
            message += f" Slow too: {name_ranks([other.rank for other in others]).lower()}."
        action = "Look at that rank's data, clocks and host. If it is the node, swap it."
        if (self.profile.steps or 0) < 2:
            message += " With one step, its profiler may just have started later."
            action = "Profile several steps. If it stays so, look at that rank's data and clocks."
        action = self._with_pipeline_hint(action)
        return _TimeLoss(Code.STRAGGLER, self.straggler_s, message, action)

    def _idle_time(self) -> Iterator[_TimeLoss]:
        profile, seconds = self.profile, self.seconds
        if profile.on_device:
            worker = "device"
            when = "before the host has launched the next kernel"
            action = (
                "Use a larger batch, torch.compile or CUDA graphs, and move Python work out of the "
                "step."
            )
        else:
            worker = "training thread"
            when = "outside operators"
            action = (
                "Move Python work out of the step. Saving, and loaders other than torch's, are "
                "here."
            )
        yield _TimeLoss(
            Code.DATA_WAIT,
            seconds[DATA],
            f"The {worker} is idle for {self._share_without_straggler(DATA)} while the DataLoader "
            "fetches.",
            "Add loader workers or prefetching, or tokenise ahead of time.",
        )
        busy_s = sum(rank.compute_s for rank in profile.ranks) / len(profile.ranks)
        kernels = profile.kernels or 1
        yield _TimeLoss(
            Code.LAUNCH_BOUND,
            seconds[LAUNCH],
            f"The {worker} is idle for {self._share_without_straggler(LAUNCH)}, {when}. There are "
            f"{plural(round(profile.kernels), 'kernel')}, of {duration(busy_s / kernels)} on "
            "average. The profiler adds to this.",
            action,
        )
        yield _TimeLoss(
            Code.KERNEL_GAPS,
            seconds[OTHER_IDLE] * _RECOVERABLE_SHARE,
            f"The device shows no kernel for {self._share(seconds[OTHER_IDLE])}, and no late "
            f"launch explains it. That is {duration(profile.seconds.get(OTHER_IDLE, 0) / kernels)} "
            "for each kernel.",
            "A few microseconds is the cost of starting one, so fuse kernels. More means that "
            "another process shares the device, or that the profiler missed kernels, as it may in "
            "a graph.",
        )
        yield _TimeLoss(
            Code.HOST_SYNC,
            seconds[SYNC],
            f"The device runs dry for {self._share_without_straggler(SYNC)} because the host "
            f"waited for it, longest in {profile.synchroniser}.",
            "Keep .item(), .cpu(), printing and branches on tensors out of the step.",
        )

    def _pipeline_bubble(self, bubble: Bubble) -> _TimeLoss:
        message = f"A stage waits for its neighbours for {self._share(self.seconds[BUBBLE])}."
        if bubble.theory_share is not None:
            message += (
                f" {bubble.stages} equal stages with {bubble.micro_batches} micro-batches idle "
                f"{percent(bubble.theory_share)} in theory."
            )
        return _TimeLoss(
            Code.PIPELINE_BUBBLE,
            self.seconds[BUBBLE],
            message,
            "Use more micro-batches or an interleaved schedule. Above the theory, balance stages.",
        )

    def _communication(self) -> Iterator[_TimeLoss]:
        transfer_s = sum(self.seconds[name] for name in COMM.values())
        worst = max(self.profile.collectives, key=lambda each: self.seconds[COMM[each.name]])
        yield _TimeLoss(
            Code.EXPOSED_COMMUNICATION,
            transfer_s,
            f"Communication that no compute hides takes {self._share(transfer_s)}. The most is "
            f"{worst.name}: {plural(round(worst.calls), 'call')}, of which "
            f"{percent(1 - worst.exposed_s / (worst.seconds or 1))} is hidden.",
            _OVERLAP_ADVICE.get(worst.name, _SHARDING_ADVICE),
        )
        if self.seconds[WAIT] > 2 * _LEAST_SHARE * self.steps_s:
            yield _TimeLoss(
                Code.UNEVEN_RANKS,
                self.seconds[WAIT],
                f"Ranks wait for each other for {self._share_without_straggler(WAIT)}. They take "
                "turns to be late, or their profilers did not start together.",
                self._with_pipeline_hint(
                    "Balance the batches by their tokens, and look for pauses such as garbage "
                    "collection."
                ),
            )

    def _memory_traffic(self) -> Iterator[_TimeLoss]:
        if operators := self._costliest(*MEMORY.values()):
            call, spent = operators[0]
            memory_bound_s = sum(self.seconds[name] for name in MEMORY.values())
            action = "Fuse them: torch.compile, fused norms and losses, and a fused optimizer."
            if re.search("Compiled|triton_", call.name + spent.kernel):
                action = "They are compiled already, so use a larger batch or hand-fused kernels."
            yield _TimeLoss(
                Code.MEMORY_BOUND,
                memory_bound_s * _RECOVERABLE_SHARE,
                f"Kernels that only move memory take {self._share(memory_bound_s)}. The costliest "
                f"is {_describe(call, spent)}.",
                action,
            )
        if operators := self._costliest(COPIES):
            yield _TimeLoss(
                Code.COPIES,
                self.seconds[COPIES],
                f"Copies that no compute hides take {self._share(self.seconds[COPIES])}. The "
                f"costliest is {_describe(*operators[0])}.",
                "Pin host memory, and copy with non_blocking=True on another stream.",
            )

    def _slow_kernels(self, group: str) -> Iterator[_TimeLoss]:
        """Matmul or attention below its ceiling. The operator named lags most behind the best."""
        operators = self._costliest(group)
        if not operators:
            return
        counted = [(call, spent) for call, spent in operators if call.flops]
        best_rate = max((c.flops * s.calls / s.seconds for c, s in counted), default=1)
        lag_s = {c: s.seconds - c.flops * s.calls / best_rate for c, s in counted}
        # Among operators that lag equally, the one that takes longest is named.
        counted.sort(key=lambda item: -lag_s[item[0]] - item[1].seconds * 1e-3)
        lost_s = below_peak_s = self.seconds[BELOW_PEAK[group]]
        if not self.profile.on_device:
            # A CPU's peak is that of one ideal matmul, so the job's own best is the fairer mark.
            lost_s = min(lost_s, sum(lag_s.values()) / self.profile.window_s * self.steps_s)
        code, action = _SLOW_KERNEL_ADVICE[group]
        yield _TimeLoss(
            code,
            lost_s * _RECOVERABLE_SHARE,
            f"{group.capitalize()} kernels lose {self._share(below_peak_s)} by running below their "
            f"ceiling. The most is lost in {_describe(*(counted or operators)[0])}.",
            action,
        )


def _describe(call: ProfiledOperator, spent: OperatorTime) -> str:
    text = f"{shorten_name(call.name, _LONGEST_NAME)} {shapes(call.shapes)}".strip()
    if call.flops:
        text += f" at {speed(call.flops * spent.calls / spent.seconds)}"
    if spent.kernel != call.name:
        text += f" (kernel {shorten_name(spent.kernel, _LONGEST_NAME)})"
    return text
