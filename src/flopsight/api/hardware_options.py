"""The options that name the device, the benchmarks of `--bench`, and the peak that they give."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from flopsight.bench.peak import resolve_peak
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.errors import InputError
from flopsight.core.peak import Peak
from flopsight.core.quantities import Quantity, optional
from flopsight.hardware.catalogue import catalogue, count_devices

# Imports are most of the time of `calc`, so those of benchmarks wait until there is one.
if TYPE_CHECKING:
    from flopsight.reports.results.benchmark import Benchmark

OneBenchmark: TypeAlias = "str | os.PathLike[str] | Benchmark"
GivenBenchmarks: TypeAlias = "OneBenchmark | Sequence[OneBenchmark] | None"


class HardwareOptions(NamedTuple):
    """The options that name the device, in the order of `resolve_peak`'s arguments."""

    device: str | None
    dtype: str | None
    peak_tflops: Quantity | None
    devices_file: str | os.PathLike[str] | None

    @classmethod
    def read(
        cls, device: Any, dtype: Any, peak_tflops: Any, devices_file: Any
    ) -> "HardwareOptions":
        """Bad values are refused now, since the peak may turn out not to need them."""
        optional(quantities.tflops, peak_tflops, "--peak-tflops")
        if devices_file:
            catalogue(devices_file)
        return cls(device, None if dtype is None else dtype_name(dtype), peak_tflops, devices_file)

    @property
    def names_device(self) -> bool:
        """Whether the user gave the device, by its name or by its peak."""
        return self.device is not None or self.peak_tflops is not None

    def count_devices(self, num_devices: Quantity | None) -> int | None:
        """The job's devices, by `--num-devices` or by the name of a TPU slice. Both must agree."""
        given = optional(quantities.count, num_devices, "--num-devices")
        return count_devices(self.device, given, self.devices_file)

    def peak(self, benchmarks: "Sequence[Benchmark]" = ()) -> Peak:
        """A benchmark names the device. If that has no datasheet, its burst rate is the peak."""
        if not benchmarks:
            return resolve_peak(*self)
        from flopsight.analysis.benchmark_findings import matmul_rates

        last = benchmarks[-1]
        dtype = dtype_name(self.dtype or last.dtype)
        rates = matmul_rates(benchmarks, dtype)
        has_no_datasheet = last.device in (None, "cpu") and self.device in (None, last.device)
        if has_no_datasheet and rates and not self.peak_tflops:
            return Peak(
                dtype=dtype,
                flops_per_s=rates[0],
                device=last.device,
                device_name=last.device_name,
                basis="measured",
                source="burst rate of `flopsight bench`",
            )
        return resolve_peak(*self._replace(device=self.device or last.device))


def read_benchmarks(given: GivenBenchmarks) -> "tuple[Benchmark, ...]":
    """The benchmarks that `--bench` names, as paths or as results."""
    if given is None:
        return ()
    from flopsight.reports.results.benchmark import Benchmark
    from flopsight.sources import benchmark_file
    from flopsight.sources.nccl_tests import is_nccl_test

    items = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    benchmarks = []
    for item in items:
        if isinstance(item, Benchmark):
            benchmarks.append(item)
        elif is_nccl_test(path := Path(item).expanduser()):
            raise InputError(f"{path} is from nccl-tests. Give it to `flopsight plan`.")
        else:
            benchmarks.append(benchmark_file.read(path))
    return tuple(benchmarks)
