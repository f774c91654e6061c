"""What a meter is measuring: the model's ledger, the device's peak, and the job's layout."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flopsight.analysis.runs.serving import GENERATE
from flopsight.bench.peak import resolve_memory, resolve_observed_peak, resolve_peak
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import Peak
from flopsight.core.record import RankLog, ServingBasis, TrainingBasis
from flopsight.core.workload import Workload
from flopsight.counting import footprints
from flopsight.counting.source import CountableModel, is_module
from flopsight.counting.transformer_shape import transformer_shape
from flopsight.hardware.catalogue import count_devices
from flopsight.hardware.device import LocalDevice
from flopsight.meter import batches, clock
from flopsight.meter.batches import Batch
from flopsight.meter.distributed import rank_share
from flopsight.meter.faults import Faults
from flopsight.meter.frameworks import software
from flopsight.meter.options import MeterOptions
from flopsight.meter.tally import CountingRecipe

if TYPE_CHECKING:
    from flopsight.meter.generate_prices import GeneratePrices
    from flopsight.meter.live.count import ObservedModel

# Without a bound on what later batches hold, this is how far a window is looked for.
_LONGEST_EXPECTED = 8192 + 8
_RESCORE = "The work and time are recorded, so `flopsight report` can compute MFU later with"


@dataclass(frozen=True, kw_only=True)
class FirstBatch:
    """What is kept of the first batch: its size, a tensor's device, and among ranks a checksum."""

    size: Batch | None = None
    device: Any = None
    checksum: int | None = None


class JobDetector:
    """Detects the job's model, device, dtype and layout.

    Most of that is learned at the first step, when the model has reached its device. A part that
    cannot be learned is left out with a warning, and the rest goes on.
    """

    def __init__(self, model: object, options: MeterOptions, faults: Faults) -> None:
        self._options, self._faults = options, faults
        self.source: CountableModel | None = None
        self._autocast: str | None = None
        self._stop_watching: Callable[[], str | None] = lambda: None
        with self._model_faults():
            self.source = None if model is None else CountableModel(model)
        self.has_decoder = bool(self.source and self.source.has_decoder)
        self.module: Any = model if is_module(model) else None
        # A config or a name is counted in place of the module that the job trains.
        self._is_named = model is not None and self.module is None
        # How batches are taken where they are not as the model's count has them.
        self.recast: Callable[[Batch], Batch | None] | None = None
        # Until the layout is known, the job may be context parallel.
        self.may_slice_rows = True
        # What to count by once a second model trains, if the first is counted by its config.
        self.basis_for_two_models: TrainingBasis | None = None
        self.watch()

    def set_trained_module(self, module: Any) -> None:
        """`module` is what the job trains."""
        self.module = module
        if self.source is None and module is not None and not self._is_named:
            # Its operators are counted, whatever a config reader makes of it.
            with suppress(InputError):
                self.source = CountableModel(module)
                self.has_decoder = self.source.has_decoder

    def watch(self) -> None:
        """Notice autocast, until `close`."""
        if "torch" in sys.modules and self._options.dtype is None and not self._autocast:
            from flopsight.meter.precision import watch_autocast

            self._stop_watching = watch_autocast()

    def close(self) -> None:
        self._autocast = self._stop_watching() or self._autocast

    @contextmanager
    def _guard(self, code: Code, effect: str, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._faults.warn(code, effect, error, action)

    def _model_faults(self) -> Any:
        return self._guard(Code.MODEL_UNREAD, "The model is not counted", f"{_RESCORE} --model.")

    def torch_device(self, first: FirstBatch) -> Any:
        """Where torch's work runs, if torch has any."""
        if "torch" not in sys.modules:
            return None
        from flopsight.hardware.torch_device import job_device

        return job_device(self._options.device, self.module, first.device)

    def clock(self, device: Any) -> clock.Clock | None:
        """A clock that records events on `device`, if that has any."""
        if device is None:
            return None
        from flopsight.meter import device_events

        if not device_events.has_events(device):
            return None
        return clock.device_clock(partial(device_events.record_event, device))

    def learn(
        self,
        first: FirstBatch,
        device: Any,
        flops_given: bool,
        log: RankLog,
        observe: Callable[[rank_share.Share], "ObservedModel | None"] | None,
    ) -> tuple[TrainingBasis, CountingRecipe]:
        """Describe the run after its first step. `observe` counts that step, if it ran any work."""
        share = rank_share.Share(self.module, self._options, log)
        degrees: dict[str, Any] = share.degrees
        basis = TrainingBasis(
            devices=self._options.num_devices or 1,
            batch_id=first.checksum,
            pipeline_rank=share.stage,
            **degrees,
        )
        if hasattr(self.module, "modules"):
            basis.framework = software.framework_of(self.module)
            basis.zero = software.zero_stage_of(self.module)
        for finding in share.findings:
            self._faults.note(finding)
        self.close()
        size, cp = first.size, basis.cp
        observed = observe(share) if observe else None
        basis.dtype_is_given = self._options.dtype is not None
        with self._guard(
            Code.PEAK_UNKNOWN, "The device's peak is not known", f"{_RESCORE} --device."
        ):
            if observed and observed.dtype and not basis.dtype_is_given:
                basis.dtype = observed.dtype
            else:
                basis.dtype = self._dtype(self._autocast, device)
            basis.devices = self._devices_of_process(log.world_size)
            basis.peak = self._peak(device, basis.dtype)
        if size and observed and observed.width and size.width == observed.width * cp:
            cp = 1  # The meter is given the batch before it is cut.
        self.may_slice_rows = cp > 1
        with self._model_faults():
            if observe and not self._prefers_config(share, observed):
                self._take_observed(basis, share, observed)
            else:
                basis.ledger = self._described_ledger(size, basis.cp, flops_given)
                if observed and not self._is_named:
                    self.basis_for_two_models = basis.changed()
                    self._take_observed(self.basis_for_two_models, share, observed)
        if size and observed and observed.has_length_first:
            size, self.recast = _transposed(size), _transposed
        if share.stage:
            self.recast = _tokens_alone if basis.stage is None else batches.as_tokens
        model = self.source and self.source.model
        # The job may want the model's memory back before it closes the meter.
        self.source = self.module = None
        return basis, CountingRecipe(
            measures=frozenset(basis.ledger.measures() if basis.ledger else ()),
            seq_len=self._options.seq_len,
            has_decoder=self.has_decoder,
            patch=model.patch if model else None,
            cp=cp,
            flops_given=flops_given,
            usual_len=(size and size.width) or 0,
        )

    def _devices_of_process(self, world_size: int) -> int:
        """How many devices this process drives. The ranks share a TPU slice evenly."""
        named, given = self._options.device, self._options.num_devices
        devices = count_devices(named, given and given * world_size) or world_size
        if devices % world_size:
            raise InputError(f"{named} has {devices} devices, for {world_size} ranks.")
        return devices // world_size

    def _peak(self, device: Any, dtype: str | None) -> Peak:
        """A CPU's is measured, by matmuls that are no part of the job."""
        given = self._device(device), dtype, self._options.peak_tflops
        resolve = resolve_peak if self._options.dtype else resolve_observed_peak
        if "torch" not in sys.modules:
            return resolve(*given, library="numpy")
        from flopsight.pytorch.patching import hidden_from_the_job

        with hidden_from_the_job():
            return resolve(*given)

    def _prefers_config(self, share: rank_share.Share, observed: "ObservedModel | None") -> bool:
        """Whether to count the model by its config, and not by its observed operators.

        A rank's operators do not show what slices repeat, attention across ranks, or the work in
        Transformer Engine's kernels.
        """
        if self._is_named:
            return True
        if self.source is None or self.source.model is None:
            return False
        if observed is None:
            return True
        trains_whole = all(weight.requires_grad for weight in self.module.parameters())
        is_split = share.is_sliced_by_hand or share.degrees["cp"] > 1
        return trains_whole and (is_split or self.source.is_megatron)

    def _take_observed(
        self, basis: TrainingBasis, share: rank_share.Share, observed: "ObservedModel | None"
    ) -> None:
        ledger = observed.ledger if observed else Ledger(origin="traced")
        described = self.source and self.source.model
        has_lost_shapes = share.has_flattened or (share.is_sliced_by_hand and share.stage is None)
        if has_lost_shapes and described:
            sizes: dict[str, Any] = {
                "params": described.params,
                "active_params": described.active_params,
            }
            ledger = replace(ledger, formulas={}, trainable_params=None, **sizes)
        elif share.is_sliced_by_hand and basis.tp > 1:
            # This rank holds slices, which do not show the size of the whole.
            ledger = replace(ledger, params=None, active_params=None, trainable_params=None)
        if share.is_sliced_by_hand and basis.tp > 1:
            ledger = replace(ledger, formulas={}, findings=(rank_share.SLICED_BY_HAND,))
        if described:
            ledger = replace(
                ledger, shape=transformer_shape(described, Workload(), lambda _: False)
            )
        basis.ledger, basis.stage, basis.observed = ledger, share.stage, True

    def _described_ledger(self, size: Batch | None, cp: int, flops_given: bool) -> Ledger:
        """The count of a config, which is traced by transformers' own code if no reader has it."""
        source, options = self.source, self._options
        workload = Workload(recompute=options.recompute or "none")
        if source is None or (source.model is None and (flops_given or source.module is not None)):
            return Ledger(origin="given", recompute=workload.recompute)
        if source.model is None:
            length = max(options.seq_len or 0, ((size and size.width) or 0) * cp)
            if not options.seq_len:
                length = max(length, min(source.max_len or _LONGEST_EXPECTED, _LONGEST_EXPECTED))
            return source.ledger(replace(workload, spans={Span(length): 1}))
        ledger = source.ledger(workload, partial=True)
        if source.module is not None and not all(
            w.requires_grad for w in source.module.parameters()
        ):
            ledger = replace(ledger, gaps=(*ledger.gaps, "what frozen weights and adapters change"))
        return ledger.without_recompute() if options.recompute == "none" else ledger

    def serving(self, prices: "GeneratePrices") -> ServingBasis:
        """What calls of `generate` are scored with. It is learned after them, when time is free."""
        from flopsight.meter.precision import matmul_dtype

        options, source, module = self._options, self.source, self.module
        assert source and module is not None
        tp = options.tp or 1
        basis = ServingBasis(engine=GENERATE, tp=tp, devices=options.num_devices or tp)
        device = self.torch_device(FirstBatch())
        with self._guard(
            Code.PEAK_UNKNOWN, "The device's peak is not known", f"{_RESCORE} --device."
        ):
            self.close()
            dtype = self._dtype(self._autocast, device)
            basis.peak = self._peak(device, dtype)
            basis.memory = resolve_memory(basis.peak)
        with self._model_faults():
            first, *later = prices.ledgers(source)
            basis.prefill, basis.decode = first.prefill, first.decode
            basis.later_states, basis.assumptions = tuple(later), prices.assumptions()
            basis.storage = footprints.storage(
                source.config, matmul_dtype(module, None, None) or "bf16"
            )
        return basis

    def _dtype(self, autocast: str | None, device: Any) -> str | None:
        if self._options.dtype is not None:
            return dtype_name(self._options.dtype)
        if self.module is None:
            return autocast
        from flopsight.meter.precision import matmul_dtype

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
        from flopsight.hardware.torch_device import describe

        return describe(device)


def _transposed(batch: Batch) -> Batch:
    """One that has lengths has its rows first already."""
    return Batch(batch.width, batch.rows) if batch.width and batch.lengths is None else batch


def _tokens_alone(batch: Batch) -> Batch | None:
    return batch if batch.width else None
