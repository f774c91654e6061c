"""An NVIDIA device's clock, power, throttling and activity, sampled from a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from flopsight.core.counters import (
    CLOCK,
    DRAM,
    POWER,
    REASON_BITS,
    SM,
    TENSOR,
    TENSOR_HZ,
    THROTTLED,
    UTIL,
)

PERIOD_S = 1.0
# NVML's ids of the GPM metrics, which come as percentages.
_GPM_METRICS = {SM: 2, TENSOR: 5, DRAM: 10}
_MOST_KEPT = 3600


class NvmlSampler:
    """Samples one GPU, which is given by UUID since NVML and CUDA may number GPUs differently."""

    def __init__(self, uuid: str, on_fault: Callable[[Exception], None]) -> None:
        self._samples: deque[dict[str, float]] = deque(maxlen=_MOST_KEPT)
        self._stopped = threading.Event()
        threading.Thread(
            target=self._work, args=(uuid, on_fault), name="flopsight-nvml", daemon=True
        ).start()

    def take(self) -> dict[str, float] | None:
        """The means since the last call."""
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        means = {}
        for name in sorted(set().union(*samples)):
            values = [sample[name] for sample in samples if name in sample]
            if any(values) or not name.startswith(THROTTLED):
                means[name] = round(sum(values) / len(values), 4)
        return means or None

    def close(self) -> None:
        self._stopped.set()

    def _work(self, uuid: str, on_fault: Callable[[Exception], None]) -> None:
        try:
            import pynvml

            with ExitStack() as stack:
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                activity = _GpmActivity(pynvml, handle, stack)
                while not self._stopped.wait(PERIOD_S):
                    sample = _read_state(pynvml, handle) | activity.since_last()
                    if TENSOR in sample and CLOCK in sample:
                        sample[TENSOR_HZ] = sample[TENSOR] * sample[CLOCK]
                    self._samples.append(sample)
        except Exception as error:
            on_fault(error)


def _read_state(nvml: Any, handle: Any) -> dict[str, float]:
    """The clock, power, utilization and throttle reasons. A virtual or consumer GPU lacks some."""
    state: dict[str, float] = {}
    with suppress(nvml.NVMLError):
        state[CLOCK] = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM) * 1e6
    with suppress(nvml.NVMLError):
        state[POWER] = nvml.nvmlDeviceGetPowerUsage(handle) / 1000
    with suppress(nvml.NVMLError):
        state[UTIL] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    # Drivers before 535 know the second name alone.
    for name in ("Event", "Throttle"):
        with suppress(nvml.NVMLError, AttributeError):
            bits = getattr(nvml, f"nvmlDeviceGetCurrentClocks{name}Reasons")(handle)
            return state | {THROTTLED + why: bool(bits & bit) for why, bit in REASON_BITS.items()}
    return state


class _GpmActivity:
    """SM, tensor core and DRAM activity between two snapshots, which Hopper and newer measure."""

    def __init__(self, nvml: Any, handle: Any, stack: ExitStack) -> None:
        self._nvml, self._handle = nvml, handle
        self._snapshots: list[Any] = []
        with suppress(nvml.NVMLError):
            if nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                snapshots = [nvml.nvmlGpmSampleAlloc() for _ in range(2)]
                for snapshot in snapshots:
                    stack.callback(nvml.nvmlGpmSampleFree, snapshot)
                nvml.nvmlGpmSampleGet(handle, snapshots[0])
                self._snapshots = snapshots

    def since_last(self) -> dict[str, float]:
        nvml = self._nvml
        if not self._snapshots:
            return {}
        request = nvml.c_nvmlGpmMetricsGet_t()
        request.version = nvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_GPM_METRICS)
        request.sample1, request.sample2 = self._snapshots
        for metric, number in zip(request.metrics, _GPM_METRICS.values(), strict=False):
            metric.metricId = number
        try:
            nvml.nvmlGpmSampleGet(self._handle, self._snapshots[1])
            self._snapshots.reverse()
            nvml.nvmlGpmMetricsGet(request)
        except nvml.NVMLError:
            return {}
        return {
            name: metric.value / 100
            for name, metric in zip(_GPM_METRICS, request.metrics, strict=False)
            if metric.nvmlReturn == nvml.NVML_SUCCESS and 0 <= metric.value <= 100
        }
