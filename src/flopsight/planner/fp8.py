"""Whether FP8 is ready and worth it: four answers, each with its evidence."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from flopsight.core.device_bytes import DeviceBytes, StorageBits
from flopsight.core.footprint import Footprint
from flopsight.core.measures import Span
from flopsight.core.quantities import percent, plural, short, si, speed
from flopsight.hardware.device import Device
from flopsight.reports.results.inference import Fp8Accuracy, Fp8Answer, MemoryFit

PACKAGES = {
    "torch": "scaled matmuls, on which the others build",
    "torchao": "float8 training, and dynamic FP8 inference",
    "transformer_engine": "FP8 training, as Megatron and NeMo use it",
    "vllm": "serving, with --quantization fp8",
    "sglang": "serving, with --quantization fp8",
    "tensorrt_llm": "serving of FP8 checkpoints",
}
# The most that perplexity may rise, as a share, for the answers "yes" and "marginal".
_HARMLESS_RISE = 0.01
_MARGINAL_RISE = 0.03
_LEAST_COVERAGE = 0.8
_TP_DEGREES = (1, 2, 4, 8, 16, 32, 64, 128)
_SEQUENCE_LENGTH = 4096


def hardware_answer(device: Device | None, name: str, matmul_error: str | None) -> Fp8Answer:
    """Whether the device has FP8 arithmetic.

    `matmul_error` is why an FP8 matmul failed on this machine's own GPU. It is empty if the matmul
    ran, and None if none was tried.
    """
    evidence = []
    has_fp8 = matmul_error == ""
    if device:
        rates = device.peak_flops_per_s
        has_fp8 = "fp8" in rates or "fp8" in device.unpublished
        rate_16 = rates.get("bf16") or rates.get("fp16")
        if "fp8" in rates and rate_16:
            evidence.append(
                f"{name} is rated at {speed(rates['fp8'])} in FP8, and {speed(rate_16)} in 16 bits."
            )
        elif not has_fp8:
            evidence.append(f"{name} has no FP8 arithmetic. FP8 weights would only save memory.")
    if matmul_error:
        evidence.append(f"FP8 did not run here: {matmul_error}.")
    elif matmul_error is not None:
        evidence.append("An FP8 matmul ran on this machine's device.")
    elif device is None:
        evidence.append(
            "This is a CPU. torch's FP8 calls succeed on a CPU by emulation, which proves nothing."
        )
        evidence.append("For another device, give --device.")
    return Fp8Answer(answer="yes" if has_fp8 else "no", evidence=tuple(evidence))


def software_answer(versions: Mapping[str, str], matmul_error: str | None) -> Fp8Answer:
    """Whether the installed packages, with these `versions`, can run a model in FP8."""
    evidence = [
        f"{name} {versions[name]}: {use}." for name, use in PACKAGES.items() if name in versions
    ]
    if absent := [name for name in PACKAGES if name not in versions]:
        evidence.append(f"Not installed here: {', '.join(absent)}.")
    if matmul_error is None:
        answer = "unknown"
        evidence.append("Nothing was run, since this machine has no such GPU.")
    elif matmul_error:
        answer = "no"
    elif versions.keys() - {"torch"}:
        answer = "yes"
    else:
        answer = "marginal"
        evidence.append(
            "torch alone only runs FP8 matmuls. To convert a model, install torchao or an FP8 "
            "engine."
        )
    return Fp8Answer(answer=answer, evidence=tuple(evidence))


def accuracy_answer(result: Fp8Accuracy | None) -> Fp8Answer:
    """Whether the model keeps its perplexity in FP8, by the `result` of an evaluation."""
    if result is None:
        return Fp8Answer(answer="unknown", evidence=("Give --eval FILE, with text like your own.",))
    change = result.perplexity_change
    low, high = result.interval
    how = "emulated: rounded to FP8, and multiplied in fp32" if result.emulated else "run in FP8"
    agreement = percent(result.top_token_agreement)
    evidence = [
        f"Perplexity goes from {result.perplexity:.2f} in {result.dtype} to "
        f"{result.fp8_perplexity:.2f}: {change:+.2%} (95%: {low:+.2%} to {high:+.2%}).",
        f"The top prediction is the same for {agreement} of {result.tokens:,} tokens.",
        f"Weights and activations are e4m3 with {result.recipe} scales, {how}.",
    ]
    if result.worst_layers:
        errors = ", ".join(f"{layer.name} {percent(layer.error)}" for layer in result.worst_layers)
        evidence.append(f"The worst layers' errors: {errors}.")
    if low <= _HARMLESS_RISE and high > _MARGINAL_RISE:
        answer = "unknown"
        evidence.append("That interval is too wide to tell. Give more text.")
    elif change <= _HARMLESS_RISE:
        answer = "yes"
    else:
        answer = "marginal" if change <= _MARGINAL_RISE else "no"
    if result.coverage < _LEAST_COVERAGE:
        evidence.append(f"Only {percent(result.coverage)} of the matrices are plain linear layers.")
        if answer != "no":
            answer = "unknown"
    return Fp8Answer(answer=answer, evidence=tuple(evidence))


def fit_on_devices(
    footprint: Footprint, dtype: str, storage: StorageBits, device_bytes: float | None
) -> MemoryFit:
    """The fewest devices that hold the weights, and the room that they leave for the cache."""
    whole = DeviceBytes(footprint, storage)
    devices = room_bytes = cache_tokens = None
    for tp in _TP_DEGREES:
        shard = replace(whole, tp=tp)
        if device_bytes and shard.weights_held() < device_bytes:
            room_on_each = device_bytes - shard.weights_held()
            token_bytes = shard.cache_held(Span(_SEQUENCE_LENGTH)) / _SEQUENCE_LENGTH
            devices = tp
            room_bytes = room_on_each * tp
            cache_tokens = int(room_on_each / token_bytes) if token_bytes else None
            break
    return MemoryFit(
        dtype=dtype,
        weight_bytes=whole.weights_held(),
        devices=devices,
        room_bytes=room_bytes,
        cache_tokens=cache_tokens,
    )


def memory_answer(before: MemoryFit, in_fp8: MemoryFit, device_bytes: float | None) -> Fp8Answer:
    """Whether FP8 weights need fewer devices. If they only take less room, that is marginal."""
    evidence = [_describe_fit(before, device_bytes), _describe_fit(in_fp8, device_bytes)]
    if not device_bytes:
        answer = "unknown"
        evidence.append("To see how many devices the weights need, give --device.")
    elif (in_fp8.devices or inf) < (before.devices or inf):
        answer = "yes"
    else:
        answer = "marginal" if in_fp8.weight_bytes < before.weight_bytes else "no"
    return Fp8Answer(answer=answer, evidence=tuple(evidence))


def _describe_fit(fit: MemoryFit, device_bytes: float | None) -> str:
    line = f"In {fit.dtype}, the weights take {si(fit.weight_bytes, 'B')}"
    if fit.devices and fit.room_bytes and device_bytes:
        line += f": {plural(fit.devices, 'device')} of {si(device_bytes, 'B')}, with "
        line += f"{si(fit.room_bytes, 'B')} left for the cache and activations"
        if fit.cache_tokens:
            line += f", or {short(fit.cache_tokens)} tokens"
    return f"{line}."
