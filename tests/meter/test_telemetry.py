"""The device's own readings. Without a GPU, only the driver's calls are faked."""

import threading
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch
from pytest import approx
from support import tiny

from flopsight import Meter
from flopsight.hardware import nvml, torch_device


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def metrics(request):
    percents = {pynvml.NVML_GPM_METRIC_SM_UTIL: 90, pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: 45}
    for metric in request.metrics[: request.numMetrics]:
        metric.value = percents.get(metric.metricId, 30)


@pytest.fixture
def driver(monkeypatch):
    def give(**calls):
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    hot = pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    give(
        Init=lambda: None,
        Shutdown=lambda: None,
        DeviceGetHandleByUUID={"GPU-7": "handle"}.__getitem__,
        DeviceGetClockInfo=lambda _, kind: {pynvml.NVML_CLOCK_SM: 1410}[kind],
        DeviceGetPowerUsage=lambda _: 650_000,
        DeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=99),
        DeviceGetCurrentClocksEventReasons=lambda _: hot,
        GpmQueryDeviceSupport=lambda _: SimpleNamespace(isSupportedDevice=1),
        GpmSampleAlloc=pynvml.c_nvmlGpmSample_t,
        GpmSampleFree=lambda _: None,
        GpmSampleGet=lambda *_: None,
        GpmMetricsGet=metrics,
    )
    monkeypatch.setattr(torch_device, "nvidia_uuid", lambda device: "GPU-7")
    monkeypatch.setattr(nvml, "PERIOD_S", 0.002)
    return give


def train(**options):
    with Meter(tiny.model(), **options or {"peak_tflops": 1}) as meter:
        for _ in range(12):
            time.sleep(0.02)
            meter.step(tiny.batch(4))
    return meter.report()


def test_readings_reach_the_report(driver):
    report = train()
    assert report.to_dict()["telemetry"] == {
        "sm_clock_hz": approx(1.41e9),
        "power_w": approx(650),
        "sm_active": approx(0.9),
        "tensor_active": approx(0.45),
        "throttled": {"power_cap": approx(1), "thermal": approx(1)},
    }
    assert "throttled" in tiny.codes(report)
    assert "1,410 MHz" in str(report)
    for thread in threading.enumerate():
        if thread.name == "flopsight-nvml":
            thread.join(5)
            assert not thread.is_alive()


def test_the_meters_own_samples_give_the_ladder(driver):
    report = train(device="h100", dtype="bf16")
    assert (report.counters.gpu_util, report.ofu) == approx((0.99, 0.45 * 1410 / 1830))
    assert report.energy_per_token_j == approx(650 / report.tokens_per_s)
    assert report.ceiling.flops_per_s == approx(989.4e12 * 1410 / 1830)
    assert "ceiling is 77.0% of the peak: 762.3 TFLOP/s" in " ".join(str(report).split())


def test_an_older_card_gives_what_it_has(driver):
    driver(
        GpmQueryDeviceSupport=unsupported,
        DeviceGetPowerUsage=unsupported,
        DeviceGetCurrentClocksEventReasons=unsupported,
        DeviceGetCurrentClocksThrottleReasons=lambda _: pynvml.nvmlClocksThrottleReasonSwPowerCap,
    )
    report = train()
    assert (report.telemetry.power_w, report.telemetry.tensor_active) == (None, None)
    assert report.telemetry.throttled == {"power_cap": approx(1)}
    assert "throttled" not in tiny.codes(report)


def test_no_driver_costs_the_readings_alone(driver):
    driver(Init=unsupported)
    report = train()
    assert (report.telemetry, report.total_model_flops) == (None, 12 * tiny.exact(4))
    assert "telemetry-unread" in tiny.codes(report)


@pytest.mark.gpu
def test_a_real_card_under_a_matmul():
    if torch.version.hip:
        pytest.skip("needs an NVIDIA card")
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    with Meter(peak_tflops=1000) as meter:
        end = time.monotonic() + 6
        while time.monotonic() < end:
            (a @ a)[0, 0].item()
            meter.step(flops=2 * 8192**3)
    readings = meter.report().telemetry
    assert 3e8 < readings.sm_clock_hz < 3.5e9
    assert readings.power_w > 30
    assert readings.tensor_active is None or readings.tensor_active > 0.3
