"""The peak of a metered job, by the dtypes in which its matmuls ran."""

from collections import defaultdict

from flopsight.core.peak import Peak, blend_peaks
from flopsight.core.record import TrainingBasis
from flopsight.core.work import WorkByComponent, total_work

# A dtype whose work would take less than this share of the time at the peaks is left out.
_NEGLIGIBLE_SHARE = 0.001


def observed_peak(basis: TrainingBasis, work: WorkByComponent) -> Peak | None:
    """The rate at which `work` would go with each dtype at its own peak.

    A peak or a dtype that the user gave stands, as does a CPU's, which is measured for one dtype.
    """
    peak = basis.peak
    if peak is None or peak.basis == "user" or basis.dtype_is_given:
        return peak
    if peak.dtype not in peak.by_dtype:
        return peak
    flops: dict[str, float] = defaultdict(float)
    for dtype, amount in total_work(work.values()).dtype_flops.items():
        flops[_dtype_with_peak(dtype, peak)] += amount
    seconds = {dtype: amount / peak.by_dtype[dtype] for dtype, amount in flops.items()}
    least_s = _NEGLIGIBLE_SHARE * sum(seconds.values())
    flops = {dtype: amount for dtype, amount in flops.items() if seconds[dtype] > least_s}
    return peak if flops.keys() <= {peak.dtype} else blend_peaks(peak, flops, peak.by_dtype)


def _dtype_with_peak(dtype: str, peak: Peak) -> str:
    if dtype == "tf32" and dtype not in peak.by_dtype:
        dtype = "fp32"
    return dtype if dtype in peak.by_dtype else peak.dtype
