"""Inference is judged by how far it is from its own ceiling, and not by its MFU."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from flopsight.core.finding import Finding, by_severity
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import percent, si
from flopsight.reports.result import Report, Verdict
from flopsight.reports.results.inference import Point

Scored = TypeVar("Scored", bound=Report)

# Shares of the ceiling at which a job is near it, and under which it is far below. Kernels come
# closer to the bandwidth than a whole forward pass does to the peak.
_SHARES = {"memory": (0.65, 0.45), "compute": (0.40, 0.30)}
_LEAST_BATCH, _ROUNDING = 1.5, 1.02
_CAUSES = {
    "decode": (
        "That points to batching or cache fragmentation: passes run with fewer sequences than "
        "they could, or wait for the host.",
        "Use continuous batching, a paged cache and CUDA graphs, and look for preempted requests.",
    ),
    "prefill": (
        "That points to missing fused attention, whose scores then go through memory.",
        "Use FlashAttention or a like kernel. If it is on, look at tensor-parallel traffic.",
    ),
}
NO_BATCH = Code.NO_CEILING.info(
    message="Decode's ceiling depends on its batch, which is not known.",
    action="Give --batch, the sequences that are decoded together.",
)
NO_BANDWIDTH = replace(
    NO_BATCH,
    message="The device's memory bandwidth is not known, so there is no MBU and no ceiling.",
    action="Give --device, --bandwidth-gbs, or --bench with a file of `flopsight bench memory`.",
)


class Gap(NamedTuple):
    """`batch` is the sequences in one pass of one copy of the model."""

    phase: str
    bound: str
    mfu: float
    ceiling: float
    batch: float
    on_cpu: bool = False


def judge(gap: Gap) -> tuple[Verdict, list[Finding]]:
    share, (near, far) = gap.mfu / gap.ceiling, _SHARES[gap.bound]
    said = (
        f"{gap.phase.capitalize()} at {percent(gap.mfu)} MFU reaches {share:.0%} of the "
        f"{percent(gap.ceiling)} that {gap.bound} allows."
    )

    def found(code: Code, cause: str, action: str) -> tuple[Verdict, list[Finding]]:
        message = f"{said} {cause}"
        return Verdict(status=str(code), message=message), [code.warning(message, action)]

    if share > _ROUNDING:
        cached = " A small model may also stay in a CPU's cache." * gap.on_cpu
        return found(
            Code.ABOVE_CEILING,
            "So fewer bytes move than were counted: a larger batch, a shorter context, quantised "
            f"weights, shared prefixes or speculative decoding.{cached}",
            "Check --batch, --context, --weight-dtype, --kv-dtype and --tp.",
        )
    if gap.batch < _LEAST_BATCH and gap.bound == "memory":
        verdict, (finding,) = found(
            Code.BATCH_TOO_SMALL,
            "Batch 1 is too small to say anything about the device: every pass reads all the "
            "weights for one sequence.",
            "Measure with many sequences at once. For one, judge by MBU and the time of a token.",
        )
        return replace(verdict, status="not-judged"), [replace(finding, severity="info")]
    if share >= near:
        return Verdict(status="near-ceiling", message=f"{said} That is well optimised."), []
    if share >= far or gap.on_cpu:
        return Verdict(status="under-ceiling", message=f"{said} There is room to gain."), []
    return found(Code.BELOW_CEILING, *_CAUSES[gap.phase])


def with_verdict(report: Scored, verdict: Verdict, findings: list[Finding]) -> Scored:
    """A figure that is over the peak has its verdict already."""
    if report.verdict.status == "above-peak":
        return report
    return replace(report, verdict=verdict, findings=by_severity([*report.findings, *findings]))


def beside(report: Report, point: Point, bytes_per_s: float, copies: float) -> Report:
    """`point` is a pass of each of the `copies` of the model."""
    assert report.mfu is not None
    batch = (report.global_batch or copies) / copies
    gap = Gap(
        report.phase, point.bound, report.mfu, point.mfu_ceiling, batch, report.device == "cpu"
    )
    verdict, findings = judge(gap)
    report = replace(
        report,
        mbu=(report.model_flops_per_s_per_device or 0) / point.intensity / bytes_per_s,
        mfu_ceiling=point.mfu_ceiling,
        ceiling_share=report.mfu / point.mfu_ceiling,
        tokens_per_s_ceiling=point.tokens_per_s_ceiling * copies,
        bound=point.bound,
        bandwidth_bytes_per_s=bytes_per_s,
    )
    return with_verdict(report, verdict, [*findings, *too_large(point)])


def too_large(point: Point) -> list[Finding]:
    finding = Code.DOES_NOT_FIT.warning(
        message=f"Each device would hold {si(point.memory_bytes, 'B')}, which is more than it has.",
        action="Give a higher --tp, a narrower --weight-dtype or --kv-dtype, or a smaller batch.",
    )
    return [finding] * (point.fits is False)
