"""A loss of time, and the evidence from which the losses of a traced job are found."""

import re
from collections.abc import Collection
from typing import NamedTuple

from flopsight.analysis.breakdown.waterfall import Waterfall
from flopsight.core.finding_codes import Code
from flopsight.hardware.device import Device
from flopsight.reports.report import Report
from flopsight.reports.waterfall_parts import (
    BELOW_PEAK,
    MODEL,
    OF_ROLE,
    RECOMPUTE,
    UNEXPLAINED,
    UNREACHABLE,
    WAIT,
)
from flopsight.sources.profiler.profile import OperatorWork, Profile, ProfiledOperator, Trait

# A loss is worth naming if it is over this share of the steps' time.
LEAST_SHARE = 0.05
# No kernel can be made free. A better one is taken to save half of what this one loses.
RECOVERABLE_SHARE = 0.5

# CUTLASS names the kernels that it falls back to for rows that are not aligned.
UNALIGNED_KERNEL = re.compile(r"align[12]\b|unaligned")

Operators = dict[ProfiledOperator, OperatorWork]


class TimeLoss(NamedTuple):
    """One cause of lost time, whose size is that of its `parts` of the waterfall.

    A fix works on `seconds`, and could save the `recoverable` share of them. None is not known.
    """

    code: Code
    parts: Collection[str]
    seconds: float
    message: str
    action: str
    recoverable: float | None = 1.0


class DeviceRates(NamedTuple):
    """The job's peak and its device, as far as they are known."""

    flops_per_s: float | None
    device: Device | None
    is_peak_given: bool

    @classmethod
    def of(cls, report: Report, device: Device | None) -> "DeviceRates":
        return cls(report.peak_flops_per_s, device, is_peak_given=report.peak_basis == "user")

    def peak_of(self, dtype: str | None) -> float | None:
        if self.device is None or self.is_peak_given:
            return self.flops_per_s
        return self.device.peak_flops_per_s.get(dtype or "", self.flops_per_s)


class TracedJob:
    """A profile beside the waterfall that it is a part of, whose steps take `steps_s`.

    `cause_of` has the operators whose lost time has moved to the part of a named cause. Those of
    frozen models and of generation are in it from the start.
    """

    def __init__(
        self,
        waterfall: Waterfall,
        profile: Profile,
        rates: DeviceRates,
        *,
        is_decode: bool,
        mbu: float | None,
    ) -> None:
        self.waterfall = waterfall
        self.steps_s = waterfall.steps_s
        self.profile = profile
        self.rates = rates
        self.is_decode = is_decode
        self.mbu = mbu
        self.cause_of = {op: OF_ROLE[op.role] for op in profile.operators if op.role}
        self.straggler_s = profile.stragglers[0].share * self.steps_s if profile.stragglers else 0.0

    def size(self, *parts: str) -> str:
        return self.waterfall.size(*parts)

    def own_s(self, *parts: str) -> float:
        """The time of these parts, without what fixing a straggler would save of it.

        A straggler's own delay and the others' wait for it are one fault.
        """
        profile, seconds = self.profile, self.waterfall.seconds_of(parts)
        delay_s = self.straggler_s * len(profile.stragglers) / len(profile.ranks)
        if self._part_of_class(profile.slow_part or UNEXPLAINED) in parts:
            seconds -= delay_s
        if WAIT in parts:
            seconds -= self.straggler_s - delay_s
        return max(0.0, seconds)

    def has(self, trait: Trait) -> bool:
        return trait in self.profile.traits

    @property
    def is_training(self) -> bool:
        return bool(self.profile.backward)

    def scaled(self, traced_s: float) -> float:
        """A time of the trace as one of the waterfall, which may have many more steps."""
        return traced_s * self.steps_s / self.profile.window_s

    def time_of(self, operators: Operators) -> float:
        """Kernels on several streams may overlap, so this is held to the time of the steps."""
        return min(self.steps_s, self.scaled(sum(work.seconds for work in operators.values())))

    def operators_in(self, parts: Collection[str]) -> Operators:
        """The operators of these parts of the waterfall, the costliest first."""
        return {op: work for op, work in self.profile.operators.items() if op.part in parts}

    def unclaimed_operators(self) -> Operators:
        """The operators whose lost time is still in their classes' parts, the costliest first."""
        return {op: work for op, work in self.profile.operators.items() if op not in self.cause_of}

    def is_large(self, operators: Operators) -> bool:
        return self.time_of(operators) > LEAST_SHARE * self.steps_s

    def claim(self, cause: str, operators: Operators) -> None:
        """Move the time that these operators lose out of their classes' parts, into `cause`."""
        waterfall = self.waterfall
        for kernel_class in dict.fromkeys(operator.part for operator in operators):
            if kernel_class == RECOMPUTE:
                continue  # It has a fix of its own.
            source = self._part_of_class(kernel_class)
            alike = self.operators_in([kernel_class])
            lost_s = {op: self._lost_s(op, work) for op, work in alike.items()}
            own_s = sum(lost_s[op] for op in alike if op in operators)
            rest_s = sum(lost_s[op] for op in alike if op not in self.cause_of)
            # A part may hold less than its operators' time, as where padding has a share of it.
            share_s = waterfall.seconds[source] * own_s / rest_s if rest_s else 0
            waterfall.move(min(share_s, self.scaled(own_s)), cause, [source])
            if source in waterfall.modelled:
                waterfall.modelled.add(cause)
            self.cause_of |= {op: cause for op in alike if op in operators}

    def part_of(self, operator: ProfiledOperator) -> str:
        """The part of the waterfall that has the time which an operator loses."""
        return self.cause_of.get(operator) or self._part_of_class(operator.part)

    def _part_of_class(self, kernel_class: str) -> str:
        has_mfu = self.waterfall.seconds[MODEL] > 0
        return BELOW_PEAK.get(kernel_class, kernel_class) if has_mfu else kernel_class

    def _lost_s(self, operator: ProfiledOperator, work: OperatorWork) -> float:
        """An operator's time beyond what its FLOPs need at the ceiling."""
        seconds, peak = self.waterfall.seconds, self.rates.peak_of(operator.dtype)
        if not (peak and seconds[MODEL]):
            return work.seconds
        ceiling = peak * seconds[MODEL] / (seconds[MODEL] + seconds[UNREACHABLE])
        return max(0.0, work.seconds - work.flops / ceiling)


def alternatives(choices: list[str]) -> str:
    """The choices as a phrase: a, b or c."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
