"""Widening the MFU's range by signs that may be the job's own, or only quoted in a sample.

A sign is a line of a log that says how a job trains, such as `LoraConfig(r=16)`.
"""

from flopsight.analysis.logged_work import LoggedWork, pass_flops
from flopsight.core.finding_codes import Code
from flopsight.core.peak import Peak
from flopsight.counting.flop_totals import Bounds, is_too_wide
from flopsight.sources.logs.log import LoggedSettings

_DOUBT = "in text that may be a printed sample, and so may not be about this job"


def with_doubtful_frozen_weights(work: LoggedWork, if_frozen: LoggedWork) -> LoggedWork:
    """The work by the sure signs, with bounds that span the work by the doubtful ones too."""
    ratio = sum(pass_flops(if_frozen)) / sum(pass_flops(work))
    low, high = if_frozen.bounds or (1, 1)
    own_low, own_high = work.bounds or (1, 1)
    bounds: Bounds = min(1, ratio * low / own_low), max(1, ratio * (high or 1) / (own_high or 1))
    if not is_too_wide(bounds):
        return work
    finding = Code.LOG_LORA.warning(
        message=f"The log shows adapters or frozen weights {_DOUBT}. The range covers both cases.",
        action="Give --lora-rank, or --frozen-layers 0 if every weight is trained.",
    )
    return work.with_uncertainty(bounds, finding)


def with_doubtful_objective(work: LoggedWork, settings: LoggedSettings) -> LoggedWork:
    doubtful = settings.doubtful_signs
    if settings.objective or not (doubtful and doubtful.objective):
        return work
    finding = Code.LOG_OBJECTIVE.warning(
        message=f"The log shows a step of more than one pass, as in DPO or RL, {_DOUBT}. The "
        "range's lower end assumes plain training.",
        action="If a step is one plain pass over text, give --plain-steps.",
    )
    return work.with_uncertainty((1, None), finding)


def with_doubtful_precision(work: LoggedWork, settings: LoggedSettings, peak: Peak) -> LoggedWork:
    doubtful = settings.doubtful_signs
    dtype = doubtful and (doubtful.dtype or doubtful.expert_dtype)
    low_precision_peak = peak.by_dtype.get(dtype or "", 0)
    if peak.basis == "user" or low_precision_peak <= peak.flops_per_s:
        return work
    finding = Code.LOG_PRECISION.warning(
        message=f"The log shows {dtype} {_DOUBT}. The range covers both that peak and the "
        f"{peak.dtype} peak.",
        action="Give --dtype.",
    )
    return work.with_uncertainty((peak.flops_per_s / low_precision_peak, 1), finding)
