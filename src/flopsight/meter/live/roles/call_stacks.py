"""Where in the job's code a call is made. An evaluation has other lines than a step's work."""

import os
import sys
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

# The file and line of each frame, from the outermost one to the one that calls the model.
CallStack = tuple[tuple[str, int], ...]

# flopsight's own, and torch's.
_HOOKS_FOLDERS = (f"{Path(__file__).parents[3]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")
_MOST_STACKS = 64
_RECENT_STEPS = 3


def current_stack() -> CallStack:
    """The job's stack, without the innermost frames of torch and flopsight. No frame is kept."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_HOOKS_FOLDERS):
        frame = frame.f_back
    lines = []
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return _interned(tuple(reversed(lines)))


@lru_cache(maxsize=1024)
def _interned(stack: CallStack) -> CallStack:
    """One object for equal stacks, since a step may keep thousands of calls."""
    return stack


def most_shared_frames(stack: CallStack, others: Iterable[CallStack]) -> int:
    """The longest outer part that `stack` has in common with one of `others`.

    Two calls inside one `validate()` share the line that called it, and all lines around that.
    """
    return max((_shared_frames(stack, other) for other in others), default=0)


def _shared_frames(first: CallStack, second: CallStack) -> int:
    shared = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        shared += 1
    return shared


class _Visit(NamedTuple):
    """The latest `step` in which a stack made calls, and the `data_sample` of the first of them."""

    step: int
    first_sample: Any


class StackHistory:
    """The stacks that have made the calls of one purpose.

    `latest_work` are those of the last calls that were work. One verdict may be wrong, so
    `confirmed_work` needs two in a row, the second in a step with no evaluation.
    """

    def __init__(self) -> None:
        self.latest_work: set[CallStack] = set()
        self.confirmed_work: set[CallStack] = set()
        # Those that have made calls in each step that had any. None before the first such step.
        self.always_present: set[CallStack] | None = None
        self._work_of_recent_steps: deque[set[CallStack]] = deque(maxlen=_RECENT_STEPS)
        self._work_twice: set[CallStack] = set()
        self._visits: dict[CallStack, _Visit] = {}

    @property
    def recent_work(self) -> set[CallStack]:
        """Those that were work in the last few steps that had such calls."""
        return set().union(*self._work_of_recent_steps)

    @property
    def work(self) -> set[CallStack]:
        return self.latest_work | self.confirmed_work

    def seen_just_before(self, step: int) -> set[CallStack]:
        """Those that made calls in the last few steps. An evaluation seldom recurs so soon."""
        visits = self._visits.items()
        return {stack for stack, visit in visits if step - visit.step <= _RECENT_STEPS}

    def previous_sample(self, stack: CallStack) -> Any:
        """Of the stack's first call, in the last step in which it made any."""
        return self._visits[stack].first_sample if stack in self._visits else None

    def record(
        self, step: int, first_samples: dict[CallStack, Any], of_work: set[CallStack]
    ) -> None:
        """`first_samples` has each stack of the step, with the `data_sample` of its first call."""
        if len(self._visits) > _MOST_STACKS:
            self._visits.clear()
        for stack, sample in islice(first_samples.items(), _MOST_STACKS):
            self._visits[stack] = _Visit(step, sample)
        if self.always_present is None:
            self.always_present = set(first_samples)
        self.always_present.intersection_update(first_samples)
        self._work_of_recent_steps.append(of_work)
        if of_work:
            self._work_twice, self.latest_work = of_work & self.latest_work, of_work

    def confirm(self) -> None:
        """After `record`, if the step had no evaluation."""
        if len(self.confirmed_work) > _MOST_STACKS:
            self.confirmed_work.clear()
        self.confirmed_work |= self._work_twice
