"""What a meter notes about the way that it is used."""

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code

UNREAD_MASK = Code.MASK_UNREAD.warning(
    message="The attention mask is not one value for each token, so padding is counted as work.",
    action="Give the meter a 2-D attention_mask or position_ids in the batch, or tokens=.",
)
STEP_IN_PHASE = Code.STEP_IN_PHASE.info(
    message="Steps and batches inside a phase, such as evaluation, are not counted as training.",
    action="If they were training, take them out of meter.phase.",
)
STEP_AFTER_CLOSE = Code.STEP_AFTER_CLOSE.warning(
    message="Steps came after the meter was closed, and are not counted.",
    action="Keep the whole loop inside the `with` block.",
)
FLOPS_MIXED = Code.FLOPS_MIXED.warning(
    message="Some steps gave flops= and others did not. The first step decides how a run is "
    "counted, and a step that does not follow it is counted as no work.",
    action="Give flops= in every step, or in none.",
)
NO_OPTIMIZER = Code.NO_OPTIMIZER.info(
    message="The job has no torch optimizer, so each backward pass is counted as a step. The MFU "
    "does not depend on that.",
    action="If gradients accumulate, give --accumulation.",
)
ROLLOUTS_ON_A_SERVER = Code.OUTSIDE_ENGINE.warning(
    message="Rollouts come from a vLLM server outside this process. The wait for them is in the "
    "step's time. The server's FLOPs and devices are not in the MFU.",
    action="Measure the server with `flopsight watch`.",
)
WAITS_OUTSIDE = Code.OUTSIDE_WAIT.info(
    message="The process sleeps before its steps, as it does while an engine outside the process "
    "generates rollouts. That time is in the step. Any work that is done there is not counted.",
    action="If it is an inference server, such as vLLM, measure it with `flopsight watch`.",
)
CALLS_IN_ANOTHER_THREAD = Code.OTHER_THREAD.warning(
    message="A thread that does not train keeps calling a model, and those calls are not counted. "
    "If they are a teacher's or an actor's, the MFU is too low.",
    action="To measure them, make the calls in the thread that trains.",
)
NO_STEPS = Code.NO_STEPS.warning(
    message="A model was called, but no optimizer stepped after a backward pass through it.",
    action="If the job failed before its first step, look at its own error. If it trains in "
    "another way, give --accumulation, the number of passes in one step.",
)
PROFILE_MISSED = Code.PROFILE_MISSED.warning(
    message="The job ended before its steps were steady, so nothing was profiled.",
    action="Run at least four steps after the last compilation.",
)
PROFILE_YIELDED = Code.PROFILE_YIELDED.warning(
    message="The job's own profiler left too few steps free, so --profile recorded no trace.",
    action="Give the job's own trace to `flopsight report`, or turn its profiler off.",
)


def phase_in_step(name: str) -> Finding:
    return Code.PHASE_IN_STEP.info(
        message=f"The phase {name!r} runs in every step, so its time is part of the step.",
        action="Keep meter.phase for what interrupts training, such as a checkpoint.",
    )
