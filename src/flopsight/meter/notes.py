"""What a meter notes about the way that it is used."""

from flopsight.core.finding import Finding

UNREAD_MASK = Finding(
    code="mask-unread",
    severity="warning",
    message="The attention mask is not one value for each token, so padding is counted as work.",
    action="Give the meter a 2-D attention_mask or position_ids in the batch, or tokens=.",
)
STEP_IN_PHASE = Finding(
    code="step-in-phase",
    severity="info",
    message="Steps and batches inside a phase, such as evaluation, are not counted as training.",
    action="If they were training, take them out of meter.phase.",
)
STEP_AFTER_CLOSE = Finding(
    code="step-after-close",
    severity="warning",
    message="Steps came after the meter was closed, and are not counted.",
    action="Keep the whole loop inside the `with` block.",
)
FLOPS_MIXED = Finding(
    code="flops-mixed",
    severity="warning",
    message="Some steps gave flops= and others did not. The first step decides how a run is "
    "counted, and a step that does not follow it counts for nothing.",
    action="Give flops= in every step, or in none.",
)
SIZE_CHANGED = Finding(
    code="size-changed",
    severity="warning",
    message="Inputs vary in size, and part of the model's count is exact only at the first "
    "batch's. Other sizes are counted in proportion, which is wrong for attention.",
    action="Count each size with flopsight.flops(model, inputs=...), and give flops= to the step.",
)
NO_OPTIMIZER = Finding(
    code="no-optimizer",
    severity="info",
    message="The job has no torch optimizer, so each backward pass is counted as a step. The MFU "
    "does not depend on that.",
    action="If gradients accumulate, give --accumulation.",
)
STEPS_DIFFER = Finding(
    code="steps-differ",
    severity="warning",
    message="Some steps call other modules than the step that was counted, call them more or less "
    "often, or train other weights. They are counted like that step, so the FLOPs are off.",
    action="Put the calls in one module, or use flopsight.Meter and give flops= to each step.",
)
NO_STEPS = Finding(
    code="no-steps",
    severity="warning",
    message="A model was called, but no optimizer stepped after a backward pass through it.",
    action="If the job trains in another way, give --accumulation: the passes in one step.",
)


def phase_in_step(name: str) -> Finding:
    return Finding(
        code="phase-in-step",
        severity="info",
        message=f"The phase {name!r} comes with every step, so its time is part of the step.",
        action="Keep meter.phase for what interrupts training, such as a checkpoint.",
    )


def other_model(name: str) -> Finding:
    return Finding(
        code="other-model",
        severity="warning",
        message=f"Steps also run {name} outside the counted training, as a teacher, a frozen "
        "encoder or a generator is run. Its time is in the step, and its FLOPs are not.",
        action="To count it, use flopsight.Meter and give flops= to each step.",
    )
