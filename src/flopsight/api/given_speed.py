"""A speed that the user typed, as a `Run`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from flopsight.analysis.run import Hardware, Run, Speed
from flopsight.api.given_model import GivenModel
from flopsight.api.hardware_options import HardwareOptions
from flopsight.api.memory_options import MemoryOptions
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger, with_given_convention
from flopsight.core.measures import FLOPS, SEQUENCES, TOKENS, Counts, divide
from flopsight.core.peak import Peak
from flopsight.core.quantities import short
from flopsight.counting.flop_totals import FlopTotals, count_flops, peak_for_ledger

if TYPE_CHECKING:
    from flopsight.reports.results.benchmark import Benchmark

# Options that overlap must agree within this share.
_TOLERANCE = 0.01


class GivenSpeed(NamedTuple):
    """The options that say how fast a job goes, and how large its steps are. Any may be missing."""

    num_devices: int
    step_s: float | None = None
    step_tokens: float | None = None
    tokens_per_s: float | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    flops_per_s_per_device: float | None = None
    target_mfu: float | None = None


def run_from_speed(
    given: GivenSpeed,
    model: GivenModel,
    workload_options: WorkloadOptions,
    memory_options: MemoryOptions,
    hardware_options: HardwareOptions,
    benchmarks: "Sequence[Benchmark]",
    convention: str | None,
) -> Run:
    """A run of one step. If the size of a step is not given, of one sequence."""
    workload = model.workload(workload_options)
    if given.flops_per_s_per_device and not model.is_known:
        ledger = with_given_convention(
            Ledger(origin="given", phase=workload.phase, recompute=workload.recompute)
        )
    else:
        ledger = model.ledger(workload)
    sample = workload.counts(ledger.measures())
    if model.tokenless_sample:
        # A model without tokens is counted by the sample.
        sample = {**model.tokenless_sample, TOKENS: 1}
    if workload_options.lengths and not (given.step_tokens or given.global_batch):
        given = given._replace(step_tokens=sample[TOKENS])
    sequence_tokens = 1 if workload.phase == "decode" else _tokens_per_sequence(sample)
    given = _fill_in_tokens(given, sequence_tokens)
    _check_one_speed(given)

    counts = _scale_to_tokens(sample, given.step_tokens) if model.is_known else {FLOPS: 1}
    device_peak = hardware_options.peak(benchmarks)
    peak = peak_for_ledger(device_peak, ledger, counts)
    flops = count_flops(ledger, counts, convention)
    seconds = _seconds(given, flops, peak)
    steps = 1 if given.step_tokens and model.is_known else None
    speed = Speed.of(counts, seconds, steps, given.num_devices)
    run = Run(
        model=ledger,
        flops=flops,
        device_s=seconds * given.num_devices,
        hardware=Hardware.with_peak(peak, given.num_devices),
        speed=replace(
            speed,
            step_time_s=given.step_s or speed.step_time_s,
            global_batch=given.global_batch or speed.global_batch,
            micro_batch=given.micro_batch,
        ),
        target_mfu=given.target_mfu,
        benchmarks=tuple(benchmarks),
    )

    if has_roofline(model, workload_options):
        from flopsight.api.given_speed_roofline import with_roofline

        devices_file = hardware_options.devices_file
        run = with_roofline(
            run,
            workload,
            storage=memory_options.storage(model, device_peak.dtype, workload),
            memory=memory_options.device_memory(device_peak, benchmarks, devices_file),
            ledger=model.with_bytes(ledger),
            given_tp=memory_options.tp,
            given_batch=given.global_batch,
        )
    return run


def has_roofline(model: GivenModel, workload: WorkloadOptions) -> bool:
    """Whether the speed is set against a roofline, as that of inference on tokens is."""
    is_inference = workload.phase in ("prefill", "decode")
    return is_inference and model.is_known and not model.tokenless_sample


def _seconds(given: GivenSpeed, flops: FlopTotals, peak: Peak) -> float:
    """How long the work takes at the given speed."""
    if given.tokens_per_s:
        return flops.counts[TOKENS] / given.tokens_per_s
    if not flops.model_flops:
        raise InputError("the model has no matmul to count. Give --params, or --tflops alone.")
    flops_per_s = given.flops_per_s_per_device or (given.target_mfu or 1) * peak.flops_per_s
    return flops.model_flops / given.num_devices / flops_per_s


def _tokens_per_sequence(sample: Counts) -> float | None:
    return divide(sample[TOKENS], int(sample[SEQUENCES])) if SEQUENCES in sample else None


def _scale_to_tokens(sample: Counts, tokens: float | None) -> Counts:
    if tokens is None:
        return sample
    if tokens == int(tokens):
        tokens = int(tokens)  # Counts stay exact integers where they can.
    return {name: divide(n * tokens, int(sample[TOKENS])) for name, n in sample.items()}


def _fill_in_tokens(given: GivenSpeed, sequence_tokens: float | None) -> GivenSpeed:
    """Derive the tokens of a step and of a second. Options that fix them twice must agree."""
    batch, step_s = given.global_batch, given.step_s
    tokens, rate = given.step_tokens, given.tokens_per_s
    if batch and sequence_tokens:
        batch_tokens = batch * sequence_tokens
        if tokens and abs(tokens / batch_tokens - 1) > _TOLERANCE:
            raise InputError(
                f"--tokens is {tokens:,.0f}, but {batch:,} sequences of {short(sequence_tokens)} "
                f"make {batch_tokens:,.0f}. Leave out one. (4M is 4,000,000; 4Mi is 4,194,304.)"
            )
        tokens = tokens or batch_tokens
    if step_s and tokens:
        if rate and abs(rate * step_s / tokens - 1) > _TOLERANCE:
            raise InputError(
                f"--tokens-per-s is {short(rate)}, but {short(tokens)} tokens in {step_s:g} s make "
                f"{short(tokens / step_s)}. It is the rate of all devices together; leave out one."
            )
        rate = tokens / step_s
    elif step_s and rate:
        tokens = rate * step_s
    return given._replace(step_tokens=tokens, tokens_per_s=rate)


def _check_one_speed(given: GivenSpeed) -> None:
    """The options must give the speed in exactly one way."""
    is_timed = given.tokens_per_s or given.step_s
    if given.target_mfu and (is_timed or given.flops_per_s_per_device):
        raise InputError(
            "--target-mfu solves for the speed, but a speed was given too. Leave out one; to check "
            "someone's figure, use --claimed-mfu."
        )
    if given.flops_per_s_per_device and is_timed:
        raise InputError("--tflops is already the speed. Leave out --step-time and --tokens-per-s.")
    if given.step_s and not given.tokens_per_s:
        raise InputError(
            "--step-time needs the size of a step. Add --tokens, or --global-batch and --seq-len."
        )
    if not (given.tokens_per_s or given.flops_per_s_per_device or given.target_mfu):
        raise InputError(
            "no speed was given. Give --step-time with --tokens (or --global-batch and --seq-len), "
            "or --tokens-per-s, --tflops or --target-mfu."
        )
    if given.micro_batch and given.global_batch and given.micro_batch > given.global_batch:
        raise InputError(
            f"--micro-batch {given.micro_batch} is more than --global-batch {given.global_batch}. "
            "Correct one."
        )
