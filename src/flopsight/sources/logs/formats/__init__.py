"""The frameworks' formats. Where a log has the lines of several, the earliest here is read."""

from flopsight.sources.logs.formats import (
    deepspeed,
    huggingface,
    maxtext,
    megatron,
    nanogpt,
    nemo,
    torchtitan,
)

FORMATS = (
    megatron.STEPS,
    megatron.BRIDGE,
    torchtitan.STEPS,
    nemo.STEPS,
    nemo.BAR,
    maxtext.STEPS,
    nanogpt.STEPS,
    nanogpt.MODDED,
    huggingface.TOKENS,
    deepspeed.PIPELINE,
    deepspeed.TIMER,
    huggingface.BAR,
    huggingface.SUMMARY,
)
