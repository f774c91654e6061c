"""Where in the job's code a call is made. An evaluation has other lines than a step's work."""

import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType

import torch

import flopsight

# The file and line of each frame, from the outermost one to the one that calls the model.
CallSite = tuple[tuple[str, int], ...]

_HOOKS_FOLDERS = tuple(package.__path__[0] + os.sep for package in (flopsight, torch))


def current_site() -> CallSite:
    """From inside a hook. No frame is kept."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_HOOKS_FOLDERS):
        frame = frame.f_back
    lines = []
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return _one_copy(tuple(reversed(lines)))


@lru_cache(maxsize=1024)
def _one_copy(site: CallSite) -> CallSite:
    """A step may keep thousands of calls from one site."""
    return site


def most_shared_frames(site: CallSite, others: Iterable[CallSite]) -> int:
    """Two calls inside one `validate()` share the line that called it, and all lines around it."""
    return max((_shared_frames(site, other) for other in others), default=0)


def _shared_frames(first: CallSite, second: CallSite) -> int:
    pairs = zip(first, second, strict=False)
    return next(
        (n for n, (ours, theirs) in enumerate(pairs) if ours != theirs),
        min(len(first), len(second)),
    )
