"""From `--bench` to benchmarks, and to what they say of the device."""

import os
from collections.abc import Sequence
from pathlib import Path

from flopsight.analysis.benchmark_findings import matmul_rates
from flopsight.bench.peak import resolve_peak
from flopsight.core.dtypes import dtype_name
from flopsight.core.peak import Peak
from flopsight.core.quantities import Quantity
from flopsight.reports.results.benchmark import Benchmark
from flopsight.sources import benchmark_file

One = str | os.PathLike[str] | Benchmark
Given = One | Sequence[One] | None


def benchmarks(given: Given) -> tuple[Benchmark, ...]:
    many = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return tuple(
        each if isinstance(each, Benchmark) else benchmark_file.read(Path(each).expanduser())
        for each in many
        if each is not None
    )


def peak_of(
    measured: Sequence[Benchmark],
    device: str | None,
    dtype: str | None,
    peak_tflops: Quantity | None,
    devices_file: str | os.PathLike[str] | None,
) -> Peak:
    """A benchmark names the device. If that has no datasheet, its burst rate is the peak."""
    if measured:
        own = measured[-1]
        precision = dtype_name(dtype or own.dtype)
        rates = matmul_rates(measured, precision)
        if (
            own.device in (None, "cpu")
            and device in (None, own.device)
            and rates
            and not peak_tflops
        ):
            return Peak(
                dtype=precision,
                flops_per_s=rates[0],
                device=own.device,
                device_name=own.device_name,
                basis="measured",
                source="burst rate of `flopsight bench`",
            )
        device = device or own.device
    return resolve_peak(device, dtype, peak_tflops, devices_file)
