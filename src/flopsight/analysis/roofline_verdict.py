"""Inference is judged by how far it is from its own ceiling, and not by its MFU."""

from dataclasses import dataclass, replace

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.literals import Bound, Phase
from flopsight.core.quantities import percent, si
from flopsight.reports.report import Report, Verdict, VerdictStatus
from flopsight.reports.results.inference import PassLimits

# Shares of the ceiling at which a job is near it, and under which it is far below. Kernels come
# closer to the bandwidth than a whole forward pass does to the peak.
_NEAR_AND_FAR = {"memory": (0.65, 0.45), "compute": (0.40, 0.30)}
_LEAST_BATCH = 1.5
_CEILING_MARGIN = 1.02
# The likely cause, what the finding adds to it, and the action.
_FAR_BELOW_ADVICE = {
    "decode": (
        "That points to batching or cache fragmentation",
        ": forward passes run with fewer sequences than they could, or wait for the host",
        "Use continuous batching, a paged cache and CUDA graphs, and look for preempted requests.",
    ),
    "prefill": (
        "That points to missing fused attention, whose scores then go through memory",
        "",
        "Use FlashAttention or a similar kernel. If that is already on, look at tensor-parallel "
        "traffic.",
    ),
}
NO_BATCH = Code.NO_CEILING.info(
    message="Decode's ceiling depends on its batch, which is not known.",
    action="Give --batch, the number of sequences decoded together.",
)
NO_BANDWIDTH = replace(
    NO_BATCH,
    message="The device's memory bandwidth is not known, so there is no MBU and no ceiling.",
    action="Give --device, --bandwidth-gbs, or --bench with a file of `flopsight bench memory`.",
)


@dataclass(frozen=True, kw_only=True)
class RooflinePosition:
    """Where inference lies under its ceiling. The figures are the report's of the same names."""

    mbu: float | None
    mfu_ceiling: float | None
    ceiling_share: float | None
    tokens_per_s_ceiling: float | None
    bound: Bound | None
    bandwidth_bytes_per_s: float | None
    assumptions: tuple[str, ...]
    verdict: Verdict
    findings: tuple[Finding, ...]

    def attach_to(self, report: Report) -> Report:
        return replace(
            report,
            mbu=self.mbu,
            mfu_ceiling=self.mfu_ceiling,
            ceiling_share=self.ceiling_share,
            tokens_per_s_ceiling=self.tokens_per_s_ceiling,
            bound=self.bound,
            bandwidth_bytes_per_s=self.bandwidth_bytes_per_s,
            assumptions=tuple(dict.fromkeys((*report.assumptions, *self.assumptions))),
        )


def judge(
    phase: Phase, bound: Bound, mfu: float, mfu_ceiling: float, batch: float, on_cpu: bool
) -> tuple[Verdict, list[Finding]]:
    """The verdict on a phase. `batch` is the sequences in one pass of one copy of the model."""
    share = mfu / mfu_ceiling
    near, far = _NEAR_AND_FAR[bound]
    summary = _ceiling_summary(phase, bound, mfu, mfu_ceiling)
    if share > _CEILING_MARGIN:
        message = (
            f"{summary} So fewer bytes move than were counted, perhaps because of a larger batch, "
            "a shorter context, quantised weights, shared prefixes or speculative decoding."
        )
        if on_cpu:
            message += " A small model may also stay in a CPU's cache."
        action = "Check --batch, --context, --weight-dtype, --kv-dtype and --tp."
        finding = Code.ABOVE_CEILING.warning(message, action)
        return _with_finding("above-ceiling", finding)
    if batch < _LEAST_BATCH and bound == "memory":
        message = (
            f"{summary} Batch 1 is too small to say anything about the device: every pass reads "
            "all the weights for one sequence."
        )
        action = (
            "Measure with a larger batch. For one sequence, judge by MBU and the time per token."
        )
        finding = Code.BATCH_TOO_SMALL.info(message, action)
        return _with_finding("not-judged", finding)
    if share >= near:
        return Verdict(status="near-ceiling", message=f"{summary} That is well optimised."), []
    if share >= far or on_cpu:
        return Verdict(status="under-ceiling", message=f"{summary} There is room to improve."), []
    cause, detail, action = _FAR_BELOW_ADVICE[phase]
    finding = Code.BELOW_CEILING.warning(f"{summary} {cause}{detail}.", action)
    return Verdict(status="below-ceiling", message=summary, finding_code=finding.code), [finding]


def _with_finding(status: VerdictStatus, finding: Finding) -> tuple[Verdict, list[Finding]]:
    return Verdict(status=status, message=finding.message, finding_code=finding.code), [finding]


def _ceiling_summary(phase: Phase, bound: Bound, mfu: float, mfu_ceiling: float) -> str:
    return (
        f"{phase.capitalize()} at {percent(mfu)} MFU reaches {mfu / mfu_ceiling:.0%} of the "
        f"{percent(mfu_ceiling)} that {bound} allows."
    )


def does_not_fit_findings(point: PassLimits) -> list[Finding]:
    """A warning if the weights and the cache are known not to fit in a device's memory."""
    if point.fits is not False:
        return []
    finding = Code.DOES_NOT_FIT.warning(
        message=f"Each device would need {si(point.memory_bytes, 'B')} of memory, which is more "
        "than it has.",
        action="Give a higher --tp, a narrower --weight-dtype or --kv-dtype, or a smaller batch.",
    )
    return [finding]
