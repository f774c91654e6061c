"""`calc`: MFU from numbers that the user has, or throughput from an MFU."""

from dataclasses import replace
from typing import Annotated

from flopsight.analysis.analyze import analyze
from flopsight.api.given_model import GivenModel
from flopsight.api.given_speed import GivenSpeed, has_roofline, run_from_speed
from flopsight.api.hardware_options import HardwareOptions, read_benchmarks
from flopsight.api.layout_checks import check_given_layout, refuse_unused_layout
from flopsight.api.memory_options import MemoryOptions
from flopsight.api.options.declaration import HelpSection, Option, with_options
from flopsight.api.options.layout import LAYOUT_KEYWORDS, LayoutKeywords, read_setup
from flopsight.api.options.shared import (
    Benchmarks,
    Convention,
    CountKeywords,
    DeviceName,
    DevicesFile,
    Dtype,
    MemoryKeywords,
    ModelSource,
    Number,
    PeakTflops,
    Unpack,
)
from flopsight.api.options.unused import given_options, refuse_options
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError
from flopsight.core.quantities import optional
from flopsight.counting.framework_rules import convention_name
from flopsight.reports.report import Report

_SPEED = HelpSection("speed")
_QUESTIONS = HelpSection("questions")
# With --tflops and no model, the phase and the recompute are still reported.
_NEED_A_MODEL = {"tokens", *WorkloadOptions._fields} - {"phase", "recompute"}
# Inference has a use for `tp`, and the micro-batch is reported.
_FOR_THE_PLANNER = LAYOUT_KEYWORDS - {"tp", "micro_batch"}


class CalcKeywords(CountKeywords, MemoryKeywords, LayoutKeywords, total=False):
    """The model and its workload, with inference's bytes or training's layout."""


@with_options
def calc(
    model: ModelSource = None,
    *,
    step_time: Annotated[
        Number,
        Option(
            "S",
            "the time of one step with its data loading and optimizer, such as 6.2 or 6200ms",
            _SPEED,
        ),
    ] = None,
    tokens: Annotated[
        Number,
        Option(
            "N",
            "the number of tokens in a step on all devices, without padding, such as 4M or 4Mi",
            _SPEED,
        ),
    ] = None,
    global_batch: Annotated[
        Number,
        Option(
            "N", "the number of sequences in a step, on all devices", _SPEED, aliases=("--batch",)
        ),
    ] = None,
    tokens_per_s: Annotated[
        Number, Option("X", "the job's tokens a second, on all devices together", _SPEED)
    ] = None,
    tflops: Annotated[
        Number, Option("X", "the model TFLOP/s that one device achieves", _SPEED)
    ] = None,
    num_devices: Annotated[
        Number,
        Option("N", "the number of devices in the job (default: 1)", _SPEED, aliases=("-n",)),
    ] = None,
    target_mfu: Annotated[
        Number,
        Option(
            "X",
            "work out the speed that this MFU would give, such as 40%",
            _QUESTIONS,
            aliases=("--mfu",),
        ),
    ] = None,
    token_budget: Annotated[
        Number, Option("N", "work out the days that training on this many tokens takes", _QUESTIONS)
    ] = None,
    claimed_mfu: Annotated[
        Number, Option("X", "explain someone else's MFU for the same run", _QUESTIONS)
    ] = None,
    device: DeviceName = None,
    dtype: Dtype = None,
    peak_tflops: PeakTflops = None,
    devices_file: DevicesFile = None,
    bench: Benchmarks = None,
    convention: Convention = None,
    **options: Unpack[CalcKeywords],
) -> Report:
    """MFU from a speed that you have measured, or the speed at a given MFU.

    Bad input raises `InputError`.
    """
    memory = MemoryOptions.read(options)
    hardware = HardwareOptions.read(device, dtype, peak_tflops, devices_file)
    setup = read_setup(options)
    one_replica = (setup.tp or 1) * (setup.pp or 1) * (setup.cp or 1)
    speed = GivenSpeed(
        num_devices=hardware.count_devices(num_devices) or max(one_replica, setup.ep or 1),
        step_s=optional(quantities.seconds, step_time, "--step-time"),
        step_tokens=optional(quantities.amount, tokens, "--tokens"),
        tokens_per_s=optional(quantities.amount, tokens_per_s, "--tokens-per-s"),
        global_batch=optional(quantities.count, global_batch, "--global-batch"),
        micro_batch=setup.micro_batch,
        flops_per_s_per_device=optional(quantities.tflops, tflops, "--tflops"),
        target_mfu=optional(quantities.ratio, target_mfu, "--target-mfu"),
    )
    if speed.target_mfu and speed.target_mfu > 1:
        raise InputError(
            f"--target-mfu is {speed.target_mfu:.0%}, and no device exceeds its peak. Lower it."
        )
    budget = optional(quantities.count, token_budget, "--token-budget")
    claim = optional(quantities.ratio, claimed_mfu, "--claimed-mfu")
    convention = None if convention is None else convention_name(convention)
    given_model = GivenModel(model, options)
    workload = WorkloadOptions.read(options)
    benchmarks = read_benchmarks(bench)

    run = run_from_speed(speed, given_model, workload, memory, hardware, benchmarks, convention)
    given = given_options({"tokens": tokens, **options})
    _refuse_unused(given, given_model, workload)
    check_given_layout(setup, run)
    if budget and not run.speed.tokens_per_s:
        raise InputError("--token-budget needs the model. Give --model or --params.")
    if claim:
        from flopsight.analysis import claims

        run = replace(run, findings=(*run.findings, *claims.explain(claim, run)))
    run = replace(run, setup=setup, devices_file=devices_file)
    report = analyze(replace(run, token_budget=budget, claimed_mfu=claim))
    refuse_unused_layout(report, run, given, _FOR_THE_PLANNER | (set() if run.roofline else {"tp"}))
    return report


def _refuse_unused(given: list[str], model: GivenModel, workload: WorkloadOptions) -> None:
    """This comes after the count, which alone shows whether a model takes tokens."""
    if not model.is_known:
        message = "{option} needs the model. Give --model or --params, or leave it out."
        refuse_options(given, _NEED_A_MODEL, message)
    if model.tokenless_sample:
        message = "the model takes no tokens, so it is counted by the sample. Leave out {option}."
        refuse_options(given, {"seq_len", "lengths", "context", *MemoryOptions._fields}, message)
    if not has_roofline(model, workload):
        message = (
            "{option} applies only to the memory traffic of inference. Give a model with --phase "
            "prefill or decode, or leave it out."
        )
        refuse_options(given, MemoryKeywords.__annotations__, message)
    if workload.phase != "decode" and not (workload.seq_len or workload.lengths):
        message = "{option} needs the length of a sequence. Give --seq-len too."
        refuse_options(given, ("context", "target_len"), message)
