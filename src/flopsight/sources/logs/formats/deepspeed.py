"""DeepSpeed's throughput timer, and its pipeline engine. Both count the samples of all ranks."""

from dataclasses import replace

from flopsight.core.finding_codes import Code
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, STAMP, Field, Format
from flopsight.sources.logs.log import Facts

COUNTS_PADDING = Code.LOG_COUNTS_PADDING.info(
    message="This log counts whole rows, padding and all. If batches are padded, the true MFU is "
    "lower by that share.",
    action="`flopsight run` counts the real tokens.",
)


def describe(header: Header) -> Facts:
    enabled = {"bf16": "bfloat16_enabled", "fp16": "fp16_enabled"}
    each = header.size("per_device_train_batch_size")
    return Facts(
        device_sequences=each and each * (header.size("gradient_accumulation_steps") or 1),
        recompute="full" if header.flag("gradient_checkpointing") else None,
        devices=header.count(r"dist_world_size=(\d+)", r"\]   world_size \.+ (\d+)"),
        dtype=next((name for name, key in enabled.items() if header.flag(key)), None),
        seq_len=header.size("max_seq_len"),
        sequences=header.size("train_batch_size"),
        micro_batch=header.size("train_micro_batch_size_per_gpu") or each,
    )


def _of_pipeline(header: Header) -> Facts:
    """Its `world_size` is that of one stage."""
    return replace(describe(header), devices=None)


TIMER = Format(
    name="DeepSpeed",
    needle="SamplesPerSec=",
    fields=(
        Field("step", r"global_step=(\d{1,15})"),
        Field("step", r"\d/(\d{1,15}), \w{0,10}SamplesPerSec"),
        Field("sequences_per_s", rf"CurrSamplesPerSec={NUMBER}"),
        Field("mean_sequences_per_s", rf", SamplesPerSec={NUMBER}"),
        STAMP,
    ),
    requires=("step",),
    describe=describe,
    starts=("DeepSpeed info: version",),
    saves=("Saving model checkpoint",),
    findings=(COUNTS_PADDING,),
)
PIPELINE = Format(
    name="DeepSpeed",
    needle=" iter time (s): ",
    fields=(
        Field("step", r"steps: (\d{1,15})"),
        Field("step_s", rf"iter time \(s\): {NUMBER}"),
        Field("sequences_per_s", rf"samples/sec: {NUMBER}"),
        STAMP,
    ),
    requires=("step", "step_s"),
    describe=_of_pipeline,
    starts=TIMER.starts,
    saves=TIMER.saves,
    findings=TIMER.findings,
)
