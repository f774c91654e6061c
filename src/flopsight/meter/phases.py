"""Which named phases are outside the steps. Taking a step's own time out would flatter the MFU."""

import re

from flopsight.meter.recorder import DATA

_OUTSIDE = re.compile(r"check.?point|ckpt|sav(e|ing)|eval|\bval|\btest")
_OF_DATA = re.compile(r"data|load|fetch|collate")
_OF_A_STEP = re.compile(r"train|step|forward|backward|fwd|bwd|optim|loss|grad|\blog")
_MOST_NAMES = 256


class Phases:
    """A phase is part of the step if its name says so, or once it has come in two steps running."""

    def __init__(self) -> None:
        self.recurring: set[str] = set()
        self._last_step: dict[str, int] = {}

    def account(self, name: str, step: int) -> str | None:
        """The name that its time goes under, or None if it stays in the step."""
        words = name.lower().replace("_", " ")
        if _OUTSIDE.search(words):
            return name
        if _OF_DATA.search(words):
            return DATA
        if self._last_step.get(name) == step - 1:
            self.recurring.add(name)
        if name in self.recurring or _OF_A_STEP.search(words):
            return None
        if name in self._last_step or len(self._last_step) < _MOST_NAMES:
            self._last_step[name] = step
        return name
