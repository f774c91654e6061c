"""A callback for Lightning."""

import sys
from typing import TYPE_CHECKING, Any

from flopsight.integrations.callback import MeterCallback

# The same library has two names, and a Trainer accepts the callbacks of its own alone.
try:
    if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
        from lightning.pytorch import Callback
    else:
        from pytorch_lightning import Callback
except ModuleNotFoundError as error:
    raise ImportError("this callback needs the `lightning` extra: flopsight[lightning]") from error

__all__ = ["MFUCallback"]


class MFUCallback(MeterCallback, Callback):  # type: ignore[misc]
    """Logs `mfu`, `hfu`, `sustained_mfu` and `tokens_per_s` every `log_every_n_steps`."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._last_step = trainer.global_step
        self._begin(resumed=trainer.global_step > 0)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last_step:
            return
        self._last_step = trainer.global_step
        self._step()
        if trainer._logger_connector.should_update_logs and (figures := self._figures()):
            logged = bool(trainer.loggers)
            module.log_dict(figures, logger=logged, on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end()
