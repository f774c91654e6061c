"""Which named phases are outside the steps. Taking a step's own time out would flatter the MFU."""

import re
from functools import lru_cache

from flopsight.meter.recorder import DATA

# Whole words of a phase's name.
_OUTSIDE_THE_STEPS = frozenset(
    "checkpoint checkpoints checkpointing ckpt save saving eval evals evaluate evaluating "
    "evaluation val valid validate validating validation test testing".split()
)
_OF_DATA = frozenset(
    "data dataload dataloader dataloading load loader loading fetch collate".split()
)
_OF_A_STEP = frozenset(
    "train training step forward backward fwd bwd optim optimizer loss grad grads gradient "
    "gradients log logging update rollout rollouts generation reward teacher reference".split()
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MOST_NAMES = 256


@lru_cache(maxsize=_MOST_NAMES)
def _words(name: str) -> frozenset[str]:
    spelled_as_one = re.sub("(?i)check.point", "checkpoint", name)
    return frozenset(word.lower() for word in _WORD.findall(spelled_as_one))


class Phases:
    """A phase is part of the step if its name says so, or once it has come in two steps running."""

    def __init__(self) -> None:
        self.recurring: set[str] = set()
        self._last_step: dict[str, int] = {}

    def account(self, name: str, step: int) -> str | None:
        """The name that its time goes under, or None if it stays in the step."""
        words = _words(name)
        if words & _OUTSIDE_THE_STEPS:
            return name
        if words & _OF_DATA:
            return DATA
        if self._last_step.get(name) == step - 1:
            self.recurring.add(name)
        if name in self.recurring or words & _OF_A_STEP:
            return None
        if name in self._last_step or len(self._last_step) < _MOST_NAMES:
            self._last_step[name] = step
        return name
