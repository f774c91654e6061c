"""What a meter is measuring: the model's ledger, the device's peak, and the job's layout."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from flopsight.bench.peak import resolve_peak
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.ledger import ONE_SIZE, Ledger
from flopsight.core.result import LocalDevice
from flopsight.core.run import Basis
from flopsight.meter import clock, example, parts
from flopsight.meter.batches import Batch
from flopsight.meter.faults import Faults
from flopsight.meter.options import Options
from flopsight.meter.tally import Recipe
from flopsight.models.conventions import from_params
from flopsight.pytorch.source import Source

_RESCORE = "The work and time are recorded, so `flopsight report` can score them later with"


class Setting:
    """Most of it is learned at the first step, when the model has reached its device.

    A part that cannot be learned is left out with a warning, and the rest goes on.
    """

    def __init__(self, model: object, options: Options, faults: Faults) -> None:
        self._options, self._faults = options, faults
        self.source: Source | None = None
        self.only_size: tuple[object, ...] | None = None
        self._autocast: str | None = None
        self._stop_watching: Callable[[], str | None] = lambda: None
        with self._model_faults():
            self.source = None if model is None else Source(model)
        self.has_decoder = bool(self.source and self.source.has_decoder)
        self.watch()

    def watch(self) -> None:
        """Notice autocast, until `close`."""
        if "torch" in sys.modules and self._options.dtype is None and not self._autocast:
            from flopsight.pytorch.precision import watch_autocast

            self._stop_watching = watch_autocast()

    def close(self) -> None:
        self._autocast = self._stop_watching() or self._autocast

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

        values = () if batch is None else parts.named(batch).values()
        module = self.source.module if self.source else None
        return hardware.job_device(self._options.device, module, values)

    def clock(self, device: Any) -> clock.Clock | None:
        if device is None:
            return None
        from flopsight.pytorch import timer

        return (
            clock.device_clock(partial(timer.record, device)) if timer.has_events(device) else None
        )

    def learn(
        self, batch: Any, read: Batch | None, device: Any, priced: bool
    ) -> tuple[Basis, Recipe]:
        """`batch` is one of the first step, and `read` its size. A `priced` step gave its FLOPs."""
        basis = Basis(devices=self._options.num_devices or 1)
        self.close()
        with self._guard("peak-unknown", "There is no peak", f"{_RESCORE} --device."):
            basis.dtype = self._dtype(self._autocast, device)
            basis.peak = resolve_peak(
                self._device(device),
                basis.dtype,
                self._options.peak_tflops,
                use_torch="torch" in sys.modules,
            )
        with self._model_faults():
            basis.ledger = self._ledger(batch, priced)
            if self._options.recompute == "none":
                basis.ledger = basis.ledger.without_recompute()
            if read and any(finding.code == ONE_SIZE for finding in basis.ledger.findings):
                self.only_size = read.width, read.shape
        model = self.source and self.source.model
        return basis, Recipe(
            measures=frozenset(basis.ledger.measures() if basis.ledger else ()),
            seq_len=self._options.seq_len,
            has_decoder=self.has_decoder,
            patch=model.patch if model else None,
            cp=basis.cp,
            priced=priced,
            usual_len=(read and read.width) or 0,
        )

    def _dtype(self, autocast: str | None, device: Any) -> str | None:
        if self._options.dtype is not None:
            return dtype_name(self._options.dtype)
        if self.source is None or self.source.module is None:
            return autocast
        from flopsight.pytorch.precision import matmul_dtype

        return matmul_dtype(self.source.module, autocast, device)

    def _device(self, device: Any) -> str | LocalDevice | None:
        named = self._options.device
        if isinstance(named, str) and named.partition(":")[0].lower() not in ("cuda", "xpu", "mps"):
            return named
        # Without the module, a batch on the host says nothing of whose peak was given.
        on_host = device is None or device.type == "cpu"
        if self._options.peak_tflops and on_host and not (self.source and self.source.module):
            return None
        if device is None:
            return "local"
        from flopsight.pytorch.hardware import describe

        return describe(device)

    def _ledger(self, batch: Any, priced: bool) -> Ledger:
        source = self.source
        recompute = self._options.recompute or "none"
        if source is None or (priced and source.model is None):
            return Ledger(origin="given", recompute=recompute)
        try:
            return example.training_ledger(source, batch, self._options.seq_len, recompute)
        except InputError as error:
            if source.module is None:
                raise
            action = "Pass the model's own arguments as the batch, or give flops= to meter.step."
            self._faults.warn("model-untraced", "The count is by 6nd alone", error, action)
            size = sum(weight.numel() for weight in source.module.parameters())
            return replace(from_params(size, size, None, "train", recompute), name=source.name)
