"""NeMo 2's progress lines, and NeMo 1's DLLogger, in text or JSON, and its progress bar."""

from dataclasses import replace

from flopsight.sources.logs.formats import megatron
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, TIMESTAMP, LineField, LogFormat


def describe(header: LogHeader) -> LoggedSettings:
    tflops = header.find_float(rf"TFLOPs per sec per GPU={NUMBER}")
    return replace(megatron.describe(header), flops_per_s=tflops * 1e12 if tflops else None)


STEPS = LogFormat(
    name="NeMo",
    rule="megatron",
    marker="train_step_timing in s",
    fields=(
        LineField("step", rf'global_step"? ?: {NUMBER}'),
        LineField("step_s", rf'train_step_timing in s"? ?: {NUMBER}'),
        LineField("sequences", rf"global_batch_size: {NUMBER}"),
        LineField("tflops", rf'TFLOPS_per_GPU"? ?: {NUMBER}'),
        TIMESTAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    start_texts=("All distributed processes registered", '"step": "PARAMETER"'),
    evaluation_texts=("Validation: ", "Validation DataLoader"),
    checkpoint_texts=("saving model to", "checkpoint save for step"),
)
BAR = replace(
    STEPS,
    marker="train_step_timing in s=",
    fields=(
        LineField("step", rf"global_step={NUMBER}"),
        LineField("step_s", rf"train_step_timing in s={NUMBER}[\],]"),
    ),
)
