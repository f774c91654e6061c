"""Telling apart the frames of several progress bars, a block of them at a time.

A frame is a row with the bar's `step`, `total` and `clock`, in the order of the log.
"""

import numpy as np

from flopsight.core.arrays import Flags, Ints
from flopsight.sources.logs.log import EVALUATION
from flopsight.sources.logs.step_lines import LINE_KINDS, Rows, select_rows

# Two redraws have ten seconds or more between them, in which a fast bar draws about 100 frames.
_LEAST_FRAMES_BETWEEN_REDRAWS = 50
# A bar's clock has whole seconds, so two clocks may differ by this much for the same moment.
CLOCK_ERROR_S = 2
EVALUATION_MARK = LINE_KINDS.index(EVALUATION)


def first_frames(rows: Rows) -> Ints:
    """The indices of the frames that do not continue the frame before them."""
    is_break = np.diff(rows["total"]) != 0
    is_break |= (np.diff(rows["step"]) < 0) | (np.diff(rows["clock"]) < 0)
    return np.append(0, np.flatnonzero(is_break) + 1)


def without_lone_redraws(rows: Rows) -> Rows:
    """Drop a training bar's frame that lies amid those of an evaluation with as many batches.

    A thread of tqdm draws a fast bar once more when it has stood still for ten seconds. If such
    frames come often, two bars are being drawn at once, and none is dropped.
    """
    step, clock = rows["step"], rows["clock"]
    is_amid = _has_its_neighbours_total(rows)
    is_amid &= (step[2:] > step[:-2]) & (clock[2:] >= clock[:-2]) & (clock[1:-1] > clock[2:])
    amid = np.flatnonzero(is_amid) + 1
    if not len(amid):
        return rows
    is_apart = np.diff(amid, prepend=-np.inf, append=np.inf) > _LEAST_FRAMES_BETWEEN_REDRAWS
    is_kept = np.ones(len(step), bool)
    is_kept[amid[is_apart[:-1] & is_apart[1:]]] = False
    return select_rows(rows, is_kept)


def count_turns(rows: Rows) -> int:
    """How often a frame of an earlier step lies between two that follow each other."""
    step, clock = rows["step"], rows["clock"]
    is_turn = (step[1:-1] < step[:-2]) & (step[2:] > step[:-2]) & (clock[2:] > clock[:-2])
    return int((is_turn & _has_its_neighbours_total(rows)).sum())


def _has_its_neighbours_total(rows: Rows) -> Flags:
    """For each frame but the first and the last."""
    total = rows["total"]
    is_same: Flags = (total[:-2] == total[1:-1]) & (total[:-2] == total[2:])
    return is_same


def without_inner_bars(rows: Rows, outer_total: float) -> Rows:
    """Replace the bars that lie inside a bar of `outer_total` steps with a mark on its next frame.

    `BarSplitter._bar_of` finds the same one bar at a time, which is too slow for a job that
    evaluates after every step.
    """
    step, clock = rows["step"], rows["clock"]
    is_outer = rows["total"] == outer_total
    outer = np.flatnonzero(is_outer)
    is_interrupted = np.diff(outer) > 1
    if not is_interrupted.any():
        return rows
    # The outer bar's frames on both sides of each interruption.
    before, after = outer[:-1][is_interrupted], outer[1:][is_interrupted]
    firsts = first_frames(rows)
    drawn_for_s = clock - np.repeat(clock[firsts], np.diff(firsts, append=len(clock)))
    inner_s = np.maximum.reduceat(drawn_for_s, np.column_stack((before + 1, after)).ravel())[::2]
    continues = step[after] >= step[before]
    continues &= clock[after] >= clock[before] + np.maximum(0, inner_s - CLOCK_ERROR_S)
    before, after = before[continues], after[continues]

    edges = np.zeros(len(clock), np.int64)
    edges[before + 1], edges[after] = 1, -1
    marks = rows["mark"].copy()
    marks[after] = np.maximum(marks[after], EVALUATION_MARK)
    return select_rows({**rows, "mark": marks}, np.cumsum(edges) == 0)
