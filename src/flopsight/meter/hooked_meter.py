"""The base of the meters of an unchanged job, for PyTorch and for JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsight.meter.meter import Meter


class HookedMeter(Meter):
    """A meter whose steps are reported by hooks, and not by the user's loop.

    The job began `since_s` ago. `on_open` is called with the record's path once there is one.
    """

    _follows_calls = False

    def __init__(
        self, since_s: float, on_open: Callable[[Path], None] | None, options: dict[str, Any]
    ) -> None:
        self._since_s, self._on_open = since_s, on_open
        super().__init__(**options)

    def _record_path(self) -> Path | None:
        return self._outputs.path if self._outputs else None

    @property
    def on(self) -> bool:
        return self._on

    def fail(self, error: Exception) -> None:
        self._switch_off(error)
