"""Whether FP8 is ready and worth it: four answers, each with its evidence."""

from collections.abc import Mapping
from dataclasses import replace

from flopsight.core.footprint import Bytes, Footprint, Storage
from flopsight.core.measures import Span
from flopsight.core.quantities import percent, plural, short, si, speed
from flopsight.hardware.device import Device
from flopsight.reports.results.inference import Accuracy, Answer, Fit

PACKAGES = {
    "torch": "scaled matmuls, on which the others build",
    "torchao": "float8 training, and dynamic FP8 inference",
    "transformer_engine": "FP8 training, as Megatron and NeMo use it",
    "vllm": "serving, with --quantization fp8",
    "sglang": "serving, with --quantization fp8",
    "tensorrt_llm": "serving of FP8 checkpoints",
}
_HOLDS, _MARGINAL, _LEAST_COVERAGE = 0.01, 0.03, 0.8
_DEGREES = (1, 2, 4, 8, 16, 32, 64, 128)
_SEQUENCE = 4096


def hardware(device: Device | None, name: str, tried: str | None) -> Answer:
    """`tried` is what came of a product on this machine's own GPU: empty if it ran."""
    said, able = [], None
    if device:
        rates = device.peak_flops_per_s
        able = "fp8" in rates or "fp8" in device.unpublished
        wide = rates.get("bf16") or rates.get("fp16")
        if "fp8" in rates and wide:
            said.append(
                f"{name} is rated at {speed(rates['fp8'])} in FP8, and {speed(wide)} in 16 bits."
            )
        elif not able:
            said.append(f"{name} has no FP8 arithmetic. FP8 weights would save memory alone.")
    if tried is not None:
        able = not tried if able is None else able
        said.append(
            f"FP8 did not run here: {tried}." if tried else "An FP8 product ran on it here."
        )
    if device is None and tried is None:
        said.append(
            "This is a CPU. torch's FP8 calls succeed on one by emulation, which proves nothing."
        )
        said.append("For another device, give --device.")
    return Answer(answer="yes" if able else "no", evidence=tuple(said))


def software(versions: Mapping[str, str], tried: str | None) -> Answer:
    said = [
        f"{name} {versions[name]}: {use}." for name, use in PACKAGES.items() if name in versions
    ]
    if absent := [name for name in PACKAGES if name not in versions]:
        said.append(f"Not installed here: {', '.join(absent)}.")
    recipes = versions.keys() - {"torch"}
    if tried is None:
        said.append("Nothing was run, since this machine has no such GPU.")
        return Answer(answer="unknown", evidence=tuple(said))
    if not recipes and not tried:
        said.append("torch alone multiplies. To convert a model, install torchao or an engine.")
    answer = "no" if tried else "yes" if recipes else "marginal"
    return Answer(answer=answer, evidence=tuple(said))


def accuracy(found: Accuracy | None) -> Answer:
    if found is None:
        return Answer(answer="unknown", evidence=("Give --eval FILE, with text like your own.",))
    change, (low, high) = found.perplexity_change, found.interval
    how = "emulated: rounded to FP8, and multiplied in fp32" if found.emulated else "run in FP8"
    worst = ", ".join(f"{each.name} {percent(each.error)}" for each in found.worst_layers)
    said = [
        f"Perplexity goes from {found.perplexity:.2f} in {found.dtype} to "
        f"{found.fp8_perplexity:.2f}: {change:+.2%} (95%: {low:+.2%} to {high:+.2%}).",
        f"The top token is the same for {percent(found.top_token_agreement)} of {found.tokens:,}.",
        f"Weights and activations are e4m3 with {found.recipe} scales, {how}.",
        *[f"The worst layers' errors: {worst}."] * bool(worst),
    ]
    answer = "yes" if change <= _HOLDS else "marginal" if change <= _MARGINAL else "no"
    if low <= _HOLDS and high > _MARGINAL:
        said.append("That interval is too wide to tell. Give more text.")
        answer = "unknown"
    if found.coverage < _LEAST_COVERAGE:
        said.append(f"Only {percent(found.coverage)} of the matrices are plain linear layers.")
        answer = "no" if answer == "no" else "unknown"
    return Answer(answer=answer, evidence=tuple(said))


def fit(footprint: Footprint, dtype: str, storage: Storage, size: float | None) -> Fit:
    whole = Bytes(footprint, storage)
    shared = (replace(whole, tp=tp) for tp in _DEGREES)
    own = next((each for each in shared if each.weights_held() < size), None) if size else None
    room = size - own.weights_held() if own and size else None
    each = own.cache_held(Span(_SEQUENCE)) / _SEQUENCE if own else None
    return Fit(
        dtype=dtype,
        weight_bytes=whole.weights_held(),
        devices=own.tp if own else None,
        room_bytes=room * own.tp if room and own else None,
        cache_tokens=int(room / each) if room and each else None,
    )


def memory(wide: Fit, narrow: Fit, size: float | None) -> Answer:
    said = []
    for each in (wide, narrow):
        line = f"In {each.dtype}, the weights take {si(each.weight_bytes, 'B')}"
        if each.devices and each.room_bytes and size:
            line += f": {plural(each.devices, 'device')} of {si(size, 'B')}, with "
            line += f"{si(each.room_bytes, 'B')} left for the cache and activations"
            line += f", or {short(each.cache_tokens)} tokens" if each.cache_tokens else ""
        said.append(f"{line}.")
    if not size:
        said.append("For the devices that they need, give --device.")
        return Answer(answer="unknown", evidence=tuple(said))
    fewer = (narrow.devices or _DEGREES[-1] + 1) < (wide.devices or _DEGREES[-1] + 1)
    smaller = narrow.weight_bytes < wide.weight_bytes
    return Answer(answer="yes" if fewer else "marginal" if smaller else "no", evidence=tuple(said))
