"""What a meter is measuring: the model's ledger, the device's peak, and the job's layout."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flopsight.bench.peak import resolve_peak
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError, choice
from flopsight.core.ledger import Ledger
from flopsight.core.quantities import Quantity, optional
from flopsight.core.result import LocalDevice
from flopsight.core.run import Basis
from flopsight.core.workload import RECOMPUTE
from flopsight.meter import batches, clock, example
from flopsight.meter.faults import Faults
from flopsight.meter.tally import Recipe
from flopsight.models.conventions import from_params
from flopsight.pytorch.source import Source

_RESCORE = "The work and time are recorded, so `flopsight report` can score them later with"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The meter's arguments, as they were given."""

    device: Any = None
    dtype: object = None
    peak_tflops: Quantity | None = None
    seq_len: Quantity | None = None
    recompute: str | None = None
    num_devices: Quantity | None = None


class Setting:
    """Most of it is learned at the first step, when the model has reached its device.

    A part that cannot be learned is left out with a warning, and the rest goes on.
    """

    def __init__(self, model: object, options: Options, faults: Faults) -> None:
        self._options, self._faults = options, faults
        self.source: Source | None = None
        self.seq_len: int | None = None
        self._stop_watching: Callable[[], str | None] = lambda: None
        with self._model_faults():
            self.seq_len = optional(quantities.length, options.seq_len, "seq_len")
        with self._model_faults():
            self.source = None if model is None else Source(model)
        self.has_decoder = bool(self.source and self.source.has_decoder)
        if "torch" in sys.modules and options.dtype is None:
            from flopsight.pytorch.precision import watch_autocast

            self._stop_watching = watch_autocast()

    def close(self) -> None:
        self._stop_watching()

    @contextmanager
    def _guard(self, code: str, effect: str, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._faults.warn(code, effect, error, action)

    def _model_faults(self) -> Any:
        return self._guard("model-unread", "The model is not counted", f"{_RESCORE} --model.")

    def torch_device(self, batch: Any) -> Any:
        """Where torch's work runs, if torch has any."""
        if "torch" not in sys.modules:
            return None
        from flopsight.pytorch import hardware

        parts = () if batch is None else batches.named(batch).values()
        module = self.source.module if self.source else None
        return hardware.job_device(self._options.device, module, parts)

    def clock(self, device: Any) -> clock.Clock | None:
        if device is None:
            return None
        from flopsight.pytorch import timer

        return (
            clock.device_clock(partial(timer.record, device)) if timer.has_events(device) else None
        )

    def learn(self, batch: Any, device: Any, priced: bool) -> tuple[Basis, Recipe]:
        """`batch` is one of the first step. A `priced` step came with its own FLOPs."""
        basis = Basis()
        autocast = self._stop_watching()
        with self._guard("peak-unknown", "There is no peak", f"{_RESCORE} --device."):
            basis.dtype = self._dtype(autocast, device)
            given = optional(quantities.count, self._options.num_devices, "num_devices")
            basis.devices = given or 1
            basis.peak = resolve_peak(
                self._device(device),
                basis.dtype,
                self._options.peak_tflops,
                use_torch="torch" in sys.modules,
            )
        with self._model_faults():
            basis.ledger = self._ledger(batch, priced)
        model = self.source and self.source.model
        return basis, Recipe(
            measures=frozenset(basis.ledger.measures() if basis.ledger else ()),
            seq_len=self.seq_len,
            has_decoder=self.has_decoder,
            patch=model.patch if model else None,
            cp=basis.cp,
        )

    def _dtype(self, autocast: str | None, device: Any) -> str | None:
        if self._options.dtype is not None:
            return dtype_name(self._options.dtype)
        if self.source is None or self.source.module is None:
            return autocast
        from flopsight.pytorch.precision import matmul_dtype

        return matmul_dtype(self.source.module, autocast, device)

    def _device(self, device: Any) -> str | LocalDevice:
        named = self._options.device
        if isinstance(named, str) and named.partition(":")[0].lower() not in ("cuda", "xpu", "mps"):
            return named
        if device is None:
            return "local"
        from flopsight.pytorch.hardware import describe

        return describe(device)

    def _ledger(self, batch: Any, priced: bool) -> Ledger:
        source = self.source
        recompute = choice(self._options.recompute or "none", RECOMPUTE, "recompute")
        if source is None or (priced and source.model is None):
            return Ledger(origin="given", recompute=recompute)
        try:
            return example.training_ledger(source, batch, self.seq_len, recompute)
        except InputError as error:
            if source.module is None:
                raise
            action = "Pass the model's own arguments as the batch, or give flops= to meter.step."
            self._faults.warn("model-untraced", "The count is by 6nd alone", error, action)
            size = sum(weight.numel() for weight in source.module.parameters())
            return replace(from_params(size, size, None, "train", recompute), name=source.name)
