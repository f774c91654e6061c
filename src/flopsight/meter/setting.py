"""What a meter is measuring: the model's ledger, the device's peak, and the job's layout."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from flopsight.analysis.serving.report import GENERATE
from flopsight.bench.peak import resolve_memory, resolve_peak
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.ledger import ONE_SIZE, Ledger
from flopsight.core.result import LocalDevice
from flopsight.core.run import Basis, RankLog, Serving
from flopsight.meter import batches, clock, example, parallel, parts
from flopsight.meter.batches import Batch
from flopsight.meter.faults import Faults
from flopsight.meter.options import Options
from flopsight.meter.tally import Recipe
from flopsight.models import footprints
from flopsight.models.conventions import from_params
from flopsight.pytorch.source import Source, serving_workloads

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
        self.module = self.source.module if self.source else None
        self.heard: example.Arguments | None = None
        # How a later pipeline stage's batches are taken, where its input is not the model's.
        self.recast: Callable[[Batch], Batch | None] | None = None
        # What a job's module leaves out of its own count.
        self.amend: Callable[[Ledger], Ledger] = lambda ledger: ledger
        self.watch()

    def aim(self, module: Any) -> None:
        """`module` is what the job trains. A model that was named is counted in its place."""
        self.module = module
        if self.source is None and "model-unread" not in self._faults.findings:
            with self._model_faults():
                self.source = Source(module)
                self.has_decoder = self.source.has_decoder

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

        return hardware.job_device(self._options.device, self.module, self._parts(batch).values())

    def _parts(self, batch: Any) -> parts.Parts:
        if isinstance(batch, example.Arguments):
            return batch.by_name(self.module)
        return {} if batch is None else parts.named(batch)

    def clock(self, device: Any) -> clock.Clock | None:
        if device is None:
            return None
        from flopsight.pytorch import timer

        return (
            clock.device_clock(partial(timer.record, device)) if timer.has_events(device) else None
        )

    def learn(
        self, batch: Any, read: Batch | None, device: Any, priced: bool, log: RankLog
    ) -> tuple[Basis, Recipe]:
        """`batch` is one of the first step, and `read` its size. A `priced` step gave its FLOPs."""
        share = parallel.Share(self.module, self._options, log)
        degrees: dict[str, Any] = share.degrees
        basis = Basis(devices=self._options.num_devices or 1, **degrees)
        for finding in share.findings:
            self._faults.note(finding)
        self.close()
        cp, own = basis.cp, self.heard.size if self.heard else None
        if read and own and own.width and read.width == own.width * cp:
            cp = 1  # The meter is given the batch before it is cut.
        if log.world_size > 1:
            basis.batch_id = parallel.batch_id(self._parts(batch))
        if share.stage is not None:
            batch, read = self._as_stage(batch, read, share.stage)
        with self._guard("peak-unknown", "There is no peak", f"{_RESCORE} --device."):
            basis.dtype = self._dtype(self._autocast, device)
            basis.peak = resolve_peak(
                self._device(device),
                basis.dtype,
                self._options.peak_tflops,
                use_torch="torch" in sys.modules,
            )
        with self._model_faults():
            ledger = self._count(basis, share, batch, read, priced)
            if turned := self._length_first(ledger, batch, read, share):
                ledger, read, self.recast = turned, read and _turned(read), _turned
            if self.source and self.source.module is not None:
                ledger = self.amend(ledger)
            basis.ledger = (
                ledger.without_recompute() if self._options.recompute == "none" else ledger
            )
            if read and _at_one_size(ledger):
                self.only_size = read.width, read.shape
        if share.stage:
            self.recast = _tokens_alone if basis.stage is None else batches.as_tokens
        model = self.source and self.source.model
        # The job may want the model's memory back before it closes the meter.
        self.source = self.module = self.heard = None
        return basis, Recipe(
            measures=frozenset(basis.ledger.measures() if basis.ledger else ()),
            seq_len=self._options.seq_len,
            has_decoder=self.has_decoder,
            patch=model.patch if model else None,
            cp=cp,
            priced=priced,
            usual_len=(read and read.width) or 0,
        )

    def serving(self) -> Serving:
        """What calls of `generate` are scored with. It is learned after them, when time is free."""
        from flopsight.pytorch.precision import matmul_dtype

        options, source, module = self._options, self.source, self.module
        assert source and module is not None
        tp = options.tp or 1
        basis = Serving(engine=GENERATE, tp=tp, devices=options.num_devices or tp)
        device = self.torch_device(None)
        with self._guard("peak-unknown", "There is no peak", f"{_RESCORE} --device."):
            self.close()
            dtype = self._dtype(self._autocast, device)
            basis.peak = resolve_peak(self._device(device), dtype, options.peak_tflops)
            basis.memory = resolve_memory(basis.peak)
        with self._model_faults():
            ledgers = (source.with_bytes(source.ledger(w)) for w in serving_workloads(source))
            basis.prefill, basis.decode = ledgers
            basis.storage = footprints.storage(
                source.config, matmul_dtype(module, None, None) or "bf16"
            )
        return basis

    def _length_first(
        self, ledger: Ledger, batch: Any, read: Batch | None, share: parallel.Share
    ) -> Ledger | None:
        """The count with the ids as [length, batch], if only then attention has a regular shape."""
        source, whole = self.source, share.stage is None and set(share.degrees.values()) <= {1}
        if source and read and read.width and read.lengths is None and whole:
            parts = source.module.modules() if source.module is not None else ()
            if _at_one_size(ledger) and any(vars(p).get("batch_first") is False for p in parts):
                recompute = self._options.recompute or "none"
                other = example.training_ledger(source, batch, None, recompute, _turned(read))
                return None if _at_one_size(other) else other
        return None

    def _as_stage(self, batch: Any, read: Batch | None, stage: int) -> tuple[Any, Batch | None]:
        """A stage is traced with what it was called with, which is not the loop's batch."""
        if self.source:
            self.source.is_stage = True
        batch = self.heard or batch
        if not isinstance(batch, example.Arguments) or batch.size is None:
            return batch, read
        size = batches.as_tokens(batch.size) if stage else batch.size
        return batch._replace(size=size), size

    def _dtype(self, autocast: str | None, device: Any) -> str | None:
        if self._options.dtype is not None:
            return dtype_name(self._options.dtype)
        if self.module is None:
            return autocast
        from flopsight.pytorch.precision import matmul_dtype

        return matmul_dtype(self.module, autocast, device)

    def _device(self, device: Any) -> str | LocalDevice | None:
        named = self._options.device
        if isinstance(named, str) and named.partition(":")[0].lower() not in ("cuda", "xpu", "mps"):
            return named
        # Without the module, a batch on the host says nothing of whose peak was given.
        on_host = device is None or device.type == "cpu"
        if self._options.peak_tflops and on_host and self.module is None:
            return None
        if device is None:
            return "local"
        from flopsight.pytorch.hardware import describe

        return describe(device)

    def _count(
        self, basis: Basis, share: parallel.Share, batch: Any, read: Batch | None, priced: bool
    ) -> Ledger:
        source = self.source
        recompute = self._options.recompute or "none"
        if source is None or (priced and source.model is None):
            return Ledger(origin="given", recompute=recompute)
        length = self._options.seq_len or ((read and read.width) or 0) * basis.cp * (basis.cp > 1)
        try:
            count = partial(example.training_ledger, source, batch, length, recompute)
            return share.whole(basis, source, read, recompute, count)
        except InputError as error:
            if source.module is None or share.flat:
                raise
            basis.stage = share.stage
            action = (
                "Give --model, or pass the model's own arguments as the batch, or give flops= to "
                "meter.step."
            )
            self._faults.warn("model-untraced", "The count is by 6nd alone", error, action)
            size = sum(weight.numel() for weight in source.module.parameters())
            ledger = replace(from_params(size, size, None, "train", recompute), name=source.name)
            return share.unsliced(ledger)


def _at_one_size(ledger: Ledger) -> bool:
    return any(finding.code == ONE_SIZE for finding in ledger.findings)


def _turned(batch: Batch) -> Batch:
    return Batch(batch.width, batch.rows) if batch.width else batch


def _tokens_alone(batch: Batch) -> Batch | None:
    return batch if batch.width else None
