"""A trace of decode, which is judged by the bytes that it reads, and not by its FLOPs."""

from dataclasses import replace

from flopsight.analysis import roofline_verdict
from flopsight.analysis.run import Run
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import ATTENTION
from flopsight.core.literals import Bound, Phase
from flopsight.core.peak import DeviceMemory
from flopsight.reports.report import Verdict
from flopsight.sources.profiler.profile import Profile, ProfiledOperator

# With no marks, a trace is of decode if attention with one query a sequence has this share of
# attention's time. The rest is the prompt. Most matmuls then have a row for each sequence.
_LEAST_DECODE_SHARE = 0.8
_MOST_SEQUENCES = 512


def is_decode(profile: Profile, phase: Phase) -> bool:
    """Whether the user, a server's marks, or attention's shapes say that the job decodes."""
    if phase == "decode":
        return True
    if profile.backward is not False or not profile.on_device:
        return False
    attention = {op: work.seconds for op, work in profile.operators.items() if op.part == ATTENTION}
    decode_s = sum(time_s for operator, time_s in attention.items() if _has_one_query(operator))
    matmuls = {op.matmul: work.seconds for op, work in profile.operators.items() if op.matmul}
    small_s = sum(time_s for (_, rows, _, _), time_s in matmuls.items() if rows <= _MOST_SEQUENCES)
    has_few_rows = 2 * small_s >= sum(matmuls.values())
    return has_few_rows and decode_s > _LEAST_DECODE_SHARE * sum(attention.values())


def _has_one_query(attention: ProfiledOperator) -> bool:
    """The length comes before the heads or after them, and the keys are longer."""
    if len(attention.shapes) < 2 or not len(attention.shapes[0]) == len(attention.shapes[1]) == 4:
        return False
    query, key = attention.shapes[:2]
    return any(query[axis] == 1 < key[axis] for axis in (1, 2))


def with_traced_bytes(run: Run, profile: Profile, memory: DeviceMemory) -> Run:
    """The run with its MBU, by what its matmuls and its attention read and write."""
    mbu = profile.arithmetic_bytes / profile.window_s / memory.bytes_per_s
    if not (run.mfu and mbu):
        return run
    bound: Bound = "memory" if mbu > run.mfu else "compute"
    ceiling_share = max(mbu, run.mfu)
    mfu_ceiling = run.mfu / ceiling_share
    verdict, findings = roofline_verdict.judge(
        "decode", bound, run.mfu, mfu_ceiling, batch=_usual_rows(profile), on_cpu=False
    )
    tokens_per_s = run.speed.tokens_per_s
    position = roofline_verdict.RooflinePosition(
        mbu=mbu,
        mfu_ceiling=mfu_ceiling,
        ceiling_share=ceiling_share,
        tokens_per_s_ceiling=tokens_per_s / ceiling_share if tokens_per_s else None,
        bound=bound,
        bandwidth_bytes_per_s=memory.bytes_per_s,
        assumptions=(),
        verdict=verdict,
        findings=tuple(findings),
    )
    return without_guesses(replace(run, roofline=position))


def _usual_rows(profile: Profile) -> int:
    """The rows of the costliest matmul, which are the sequences that are decoded together."""
    return next((operator.matmul[1] for operator in profile.operators if operator.matmul), 1)


def without_guesses(run: Run) -> Run:
    """The finding `below-ceiling` names a likely cause. The trace's fixes name the real one."""
    roofline = run.roofline
    if roofline is None or roofline.verdict.status != "below-ceiling":
        return run
    message = f"{roofline.verdict.message} That is far below the ceiling."
    verdict = Verdict(status="below-ceiling", message=message)
    findings = tuple(each for each in roofline.findings if each.code != Code.BELOW_CEILING)
    return replace(run, roofline=replace(roofline, verdict=verdict, findings=findings))
