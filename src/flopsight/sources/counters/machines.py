"""Whether a monitor's file is of one machine.

Every machine numbers its GPUs from 0. So in a file that `srun` or `cat` made of several machines'
rows, the GPUs are more than their indices show.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from math import isnan

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code

# `srun --label` begins each line with the task's number, which is padded, and in a heterogeneous
# job may follow its component's. pdsh and clush begin it with the host.
_LABEL = re.compile(r" *((?:P\d+ +)?[\w.-]+):(?: |$)")
_MOSTLY_LABELLED = 0.8
# This many headers, each over one poll, are taken for a shell's loop.
FEWEST_LOOPS = 5
# A loop does not run the monitor again as soon as this.
_SHORTEST_LOOP_S = 0.5


def is_labelled(block: str) -> bool:
    """Whether the lines begin with the task or the host that printed them."""
    lines = [line for line in block.split("\n", 200)[:200] if line.strip()]
    return sum(bool(_LABEL.match(line)) for line in lines) > _MOSTLY_LABELLED * len(lines)


def split_by_label(blocks: Iterable[str]) -> dict[str, list[str]]:
    """Each machine's own blocks of text, with no labels."""
    machines: dict[str, list[str]] = defaultdict(list)
    for block in blocks:
        lines: dict[str, list[str]] = defaultdict(list)
        for line in block.split("\n"):
            if label := _LABEL.match(line):
                lines[label[1]].append(line[label.end() :] + "\n")
        for name, own in lines.items():
            machines[f"task {name}" if name.isdigit() else name].append("".join(own))
    return machines


class MachineSigns:
    """Is told of a file's rows and of the headers that begin a recording, in the file's order."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._recordings = 0
        self._rows_in_recording = Counter[str]()
        self._last_times_s: dict[str, float] = {}
        self._has_stacked_headers = self._has_recordings_at_once = False
        self._has_long_recording = False
        self._time_advances = self._time_returns = False

    def add_header(self) -> None:
        if self._recordings and not self._rows_in_recording:
            self._has_stacked_headers = True
        self._recordings += 1
        self._rows_in_recording.clear()

    def add_row(self, gpu: str, time_s: float) -> None:
        """`time_s` is NaN if the row has none."""
        self._rows_in_recording[gpu] += 1
        is_first_poll = self._rows_in_recording[gpu] == 1
        if not is_first_poll:
            self._has_long_recording = True
        if isnan(time_s):
            return
        if gpu in self._last_times_s:
            gap_s = time_s - self._last_times_s[gpu]
            if is_first_poll and gap_s < _SHORTEST_LOOP_S:
                self._has_recordings_at_once = True
            elif gap_s > 0:
                self._time_advances = True
            # Quick polls may share a whole second, and never a millisecond.
            elif gap_s < 0 or time_s % 1:
                self._time_returns = True
        self._last_times_s[gpu] = time_s

    def findings(self) -> list[Finding]:
        """`gpus-unnamed` if the file may be of several machines."""
        if sign := self.sign_of_several():
            return [
                Code.GPUS_UNNAMED.warning(
                    message=f"{self._source} {sign}. It may come from several machines that use "
                    "the same GPU numbers, so the number of GPUs is not known.",
                    action="Give each machine a file of its own, or record with `srun --label`.",
                )
            ]
        if self._recordings > 1 and not self._last_times_s:
            return [
                Code.GPUS_INFERRED.info(
                    message=f"The {self._recordings:,} polls of {self._source}, each under a "
                    "header, are assumed to come from one machine.",
                    action="If they come from several machines, give --num-devices.",
                )
            ]
        return []

    def sign_of_several(self) -> str | None:
        """What about the file suggests several machines, if anything does."""
        if self._has_stacked_headers:
            return "has one header right after another"
        if self._has_recordings_at_once or (self._time_advances and self._time_returns):
            return "covers the same time more than once"
        is_loop = self._recordings >= FEWEST_LOOPS and not self._has_long_recording
        if self._recordings > 1 and not self._last_times_s and not is_loop:
            return f"holds {self._recordings:,} recordings with no timestamps"
        return None
