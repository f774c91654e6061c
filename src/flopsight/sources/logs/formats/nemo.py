"""NeMo 2's progress lines, and NeMo 1's DLLogger, in text or JSON, and its progress bar."""

from dataclasses import replace

from flopsight.sources.logs.formats import megatron
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, STAMP, Field, Format
from flopsight.sources.logs.log import Facts


def describe(header: Header) -> Facts:
    tflops = header.number(rf"TFLOPs per sec per GPU={NUMBER}")
    return replace(megatron.describe(header), flops_per_s=tflops and tflops * 1e12)


STEPS = Format(
    name="NeMo",
    rule="megatron",
    needle="train_step_timing in s",
    fields=(
        Field("step", rf'global_step"? ?: {NUMBER}'),
        Field("step_s", rf'train_step_timing in s"? ?: {NUMBER}'),
        Field("sequences", rf"global_batch_size: {NUMBER}"),
        Field("tflops", rf'TFLOPS_per_GPU"? ?: {NUMBER}'),
        STAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    starts=("All distributed processes registered", '"step": "PARAMETER"'),
    evaluates=("Validation: ", "Validation DataLoader"),
    saves=("saving model to", "checkpoint save for step"),
)
BAR = replace(
    STEPS,
    needle="train_step_timing in s=",
    fields=(
        Field("step", rf"global_step={NUMBER}"),
        Field("step_s", rf"train_step_timing in s={NUMBER}[\],]"),
    ),
)
