"""A callback for the Hugging Face `Trainer`."""

import sys
from typing import Any

from flopsight.integrations.callback import MeterCallback

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("this callback needs the `torch` extra: flopsight[torch]") from error

__all__ = ["MFUCallback"]


class MFUCallback(MeterCallback, TrainerCallback):  # type: ignore[misc]
    """Adds `mfu`, `hfu`, `sustained_mfu` and `tokens_per_s` to the Trainer's own training logs."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Callbacks see a log in their order, and those that report it come before the user's.
        handler = sys._getframe(1).f_locals.get("self")
        if self in getattr(handler, "callbacks", ()):
            others = (other for other in handler.callbacks if other is not self)  # type: ignore[union-attr]
            handler.callbacks = [self, *others]  # type: ignore[union-attr]
        self._begin(resumed=state.global_step > 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if logs and "loss" in logs:
            logs.update(figures := self._figures())
            for row in state.log_history[-1:]:
                row.update(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
