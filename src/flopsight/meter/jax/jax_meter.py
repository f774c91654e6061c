"""What both meters of JAX share: the devices, the peak, and writing a program's work down."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax

from flopsight.bench.peak import resolve_observed_peak, resolve_peak
from flopsight.core.dtypes import dtype_name
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.literals import Role
from flopsight.core.measures import divide
from flopsight.core.peak import Peak
from flopsight.core.record import Component, TrainingBasis
from flopsight.core.work import WorkTotals, component_key
from flopsight.core.workload import Workload
from flopsight.counting.jaxpr.matmuls import ROUNDED_FP32
from flopsight.counting.jaxpr.program import ProgramCount
from flopsight.hardware.device import LocalDevice
from flopsight.meter.batches import Batch
from flopsight.meter.jax.device_clock import DeviceClock
from flopsight.meter.meter import Meter
from flopsight.meter.recorder import METER
from flopsight.meter.tally import CountingRecipe

FRAMEWORK = "jax"
# What each platform multiplies fp32 in, unless a program asks for the highest precision.
_ROUNDED_DTYPES = {"tpu": "bf16", "gpu": "tf32"}


class JaxMeter(Meter):
    """A meter that is given the programs that a JAX job calls."""

    _follows_calls = False

    def __init__(self, *args: Any, **options: Any) -> None:
        self.clock = DeviceClock()
        super().__init__(*args, **options)
        self.recorder, self.faults = self._recorder, self._faults
        self.recorder.now = self.clock.now
        self.recorder.window.start = self.clock.mark(self.recorder.origin)
        self._platform = "cpu"
        self._own_devices = self._all_devices = 1
        self._gaps: dict[str, tuple[str, ...]] = {}

    def begin(self, name: str, count: ProgramCount, devices: Collection[Any]) -> None:
        """Learn the setting from the first program that is counted, and the `devices` of it."""
        assert self._outputs
        recorder, start = self.recorder, self.clock.now()
        self._outputs.begin()
        own = [device for device in devices if device.process_index == jax.process_index()]
        self._platform = own[0].platform
        self._own_devices, self._all_devices = len(own), len(devices)
        basis = TrainingBasis(
            ledger=_ledger(name, count, "trained"),
            devices=self._options.num_devices or len(own),
            dtype_is_given=self._options.dtype is not None,
            observed=True,
            framework=FRAMEWORK,
        )
        try:
            basis.dtype = self._main_dtype(count)
            basis.peak = self._peak(own[0], basis)
        except Exception as error:
            action = "The work and time are recorded. Give --device to `flopsight report`."
            self.faults.warn(Code.PEAK_UNKNOWN, "The device's peak is not known", error, action)
        if named_model := self._detector.source:
            basis.ledger, basis.observed = named_model.ledger(Workload()), False
        measures = frozenset(basis.ledger.measures() if basis.ledger else ())
        recorder.recipe = CountingRecipe(measures=measures, seq_len=self._options.seq_len)
        recorder.emit(basis)
        self._detector.close()
        recorder.set_aside(METER, start, self.clock.now())
        self._begun = True

    def add_call(
        self, name: str, count: ProgramCount, role: Role = "trained", calls: int = 1
    ) -> str:
        """Add this process's share of a program's work. Returns its component's key."""
        key = component_key(role, name)
        if key not in self._gaps or not set(count.gaps) <= set(self._gaps[key]):
            gaps = self._gaps[key] = tuple(dict.fromkeys((*self._gaps.get(key, ()), *count.gaps)))
            ledger = replace(_ledger(name, count, role), gaps=gaps)
            self.recorder.emit(Component(name=name, role=role, ledger=ledger))
        self._add_work(self.recorder.window.work.of(key), count, calls)
        return key

    def add_optimizer_call(self, trained_name: str, count: ProgramCount, calls: int) -> None:
        flops = calls * sum(part.unmasked for part in count.totals)
        work = self.recorder.window.work.of(component_key("trained", trained_name))
        work.optimizer_flops += self._own_share(flops)

    def add_tokens(self, count: ProgramCount, tokens: int | float | None = None) -> None:
        """`tokens` are this process's, if the user has given them."""
        if tokens is None:
            tokens = self._own_share(count.tokens) or None
        batch = Batch(1, count.seq_len) if count.seq_len else None
        self.recorder.added.append((batch, tokens, None))

    def _own_share(self, amount: int) -> int | float:
        return divide(amount * self._own_devices, self._all_devices)

    def _add_work(self, work: WorkTotals, count: ProgramCount, calls: int) -> None:
        for part in count.totals:
            flops = self._own_share(calls * part.flops)
            if part.stage == "recompute":
                work.recompute_flops += flops
                continue
            work.flops[part.group] = work.flops.get(part.group, 0) + flops
            if dtype := self._dtype_here(part.dtype):
                work.dtype_flops[dtype] = work.dtype_flops.get(dtype, 0) + flops
            work.masked_flops += self._own_share(calls * part.unmasked) - flops
            work.margin_flops += self._own_share(calls * part.most) - flops
        work.repeated_flops += self._own_share(calls * count.repeated_flops)
        work.optimizer_flops += self._own_share(calls * count.optimizer_flops)
        work.calls_with_gaps += calls if count.gaps else 0

    def _dtype_here(self, dtype: str | None) -> str | None:
        if dtype == ROUNDED_FP32:
            return _ROUNDED_DTYPES.get(self._platform, "fp32")
        return dtype

    def _main_dtype(self, count: ProgramCount) -> str | None:
        if self._options.dtype is not None:
            return dtype_name(self._options.dtype)
        flops = Counter[str | None]()
        for part in count.totals:
            flops[self._dtype_here(part.dtype)] += part.flops
        return max(flops, key=flops.__getitem__, default=None)

    def _peak(self, device: Any, basis: TrainingBasis) -> Peak:
        options, dtype = self._options, basis.dtype
        named = options.device or LocalDevice(name=device.device_kind)
        if options.device in (None, "local") and self._platform == "cpu":
            named = "cpu"
        is_measured = named == "cpu" and not options.peak_tflops
        if is_measured:
            self.clock.wait()  # The cores must be free to be measured.
        elif self._platform == "tpu" and dtype == "fp32" and not options.dtype:
            dtype = "bf16"  # The highest precision is several passes of that.
        resolve = resolve_peak if options.dtype else resolve_observed_peak
        peak = resolve(named, dtype, options.peak_tflops, library="jax")
        if is_measured:
            # Its virtual devices share its cores.
            return replace(peak, flops_per_s=peak.flops_per_s / basis.devices)
        return peak

    def close(self) -> None:
        super().close()
        self.clock.close()


def _ledger(name: str, count: ProgramCount, role: Role) -> Ledger:
    phase: Any = "train" if count.trains and role == "trained" else "prefill"
    return Ledger(name=name, origin="traced", phase=phase, params=count.params)
