"""Whether a figure is good, where published runs give something to judge it by."""

from dataclasses import replace

from flopsight.analysis.run import Run
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.peak import Peak
from flopsight.core.quantities import percent
from flopsight.reports.report import NO_MFU, Verdict, VerdictStatus

# What well-tuned large dense training reaches, by the first word of a catalogue id. The 800s are
# the same chips with slower links.
_BANDS = {"h100": (0.35, 0.45), "h800": (0.35, 0.45), "a100": (0.50, 0.60), "a800": (0.50, 0.60)}
_LEAST_BAND_PARAMS = 6e9
_DEVICES_PER_NODE = 8
LONGEST_BAND_SEQUENCE = 8192
_LEAST_TOKENS_PER_DEVICE = 2048
_LEAST_PLAUSIBLE_MFU = 0.001


def judge(run: Run) -> tuple[Verdict, list[Finding]]:
    """The run's verdict: by the published bands for training, and by its ceiling for inference."""
    counted_mfu = run.share_of_peak(run.flops.model_flops)
    counted_hfu = run.share_of_peak(run.flops.hardware_flops)
    if run.flops.is_range_alone and run.mfu_range:
        counted_mfu = run.mfu_range[0]
    if counted_mfu and counted_mfu > 1:
        return _above_peak("MFU", counted_mfu, run)
    if counted_hfu and counted_hfu > 1:
        return _above_peak("HFU", counted_hfu, run)
    if run.roofline:
        return run.roofline.verdict, list(run.roofline.findings)
    if counted_mfu is None or run.hardware.peak is None:
        return NO_MFU, []
    if run.flops.is_too_uncertain:
        return Verdict(status="not-judged", message="The work is not known well enough."), []
    verdict, findings = _judge_by_band(run, counted_mfu, run.hardware.peak)
    return verdict, [*_wrong_unit_findings(run, counted_mfu), *findings]


def _wrong_unit_findings(run: Run, mfu: float) -> list[Finding]:
    """A warning if the MFU is so low that a typed or logged number must be in the wrong unit.

    A record, a profile and a server are measured in known units. A CPU can be this slow, a target
    is no measurement, and a bare --tflops has no model or batch to get wrong.
    """
    if not 0 < mfu < _LEAST_PLAUSIBLE_MFU or run.hardware.device == "cpu" or run.target_mfu:
        return []
    if run.speed_source == "log":
        action = (
            "Check that the batch is that of all devices. If a table's step time is in "
            "milliseconds, say so with --columns step_time_ms=NAME."
        )
    elif run.speed_source == "typed" and run.model.origin != "given":
        action = (
            "Check that --params has its suffix (70B, not 70), that --tokens is for all devices, "
            "and that --step-time is in seconds."
        )
    else:
        return []
    message = f"MFU is under {_LEAST_PLAUSIBLE_MFU:.1%}. An input is probably in the wrong unit."
    return [Code.IMPLAUSIBLY_LOW.warning(message, action)]


def _judge_by_band(run: Run, mfu: float, peak: Peak) -> tuple[Verdict, list[Finding]]:
    family = (peak.device or "").partition("-")[0]
    if reasons := _reasons_for_no_band(run, family):
        message = (
            "The published bands are for large dense 16-bit training on H100 and A100. They do "
            f"not apply to {' or '.join(reasons)}."
        )
        return Verdict(status="not-judged", message=message), []

    # The bands were counted by 6nd, and against the datasheet. They get the headline's terms.
    to_band = peak.flops_per_s / peak.by_dtype.get(peak.dtype, peak.flops_per_s)
    if "6nd" in run.mfu_by_convention:
        to_band *= run.mfu_by_convention["6nd"] / mfu
    published_low, published_high = _BANDS[family]
    low, high = published_low / to_band, published_high / to_band
    band = f"{low:.0%} to {high:.0%}"
    if abs(to_band - 1) > 0.01:
        band += f" ({published_low:.0%} to {published_high:.0%} as published, by the 6ND rule)"
    convention = run.flops.convention

    status: VerdictStatus
    if round(mfu * to_band, 3) < published_low:
        side, status = "below", "below-band"
    elif round(mfu * to_band, 3) > published_high:
        side, status = "above", "above-band"
    else:
        side, status = "within", "within-band"
    message = (
        f"{percent(mfu)} is {side} the {band} that well-tuned "
        f"large dense training reaches on {family.upper()}."
    )
    verdict = Verdict(status=status, message=message, convention=convention, band=(low, high))
    if side == "above":
        cause, action = _ABOVE_BAND_ADVICE
        verdict = replace(verdict, finding_code=Code.ABOVE_BAND)
        return verdict, [Code.ABOVE_BAND.warning(f"{message} {cause}", action)]
    if side == "below":
        cause, action = _below_band_advice(mfu / low, run.hardware.num_devices or 1)
        verdict = replace(verdict, finding_code=Code.BELOW_BAND)
        return verdict, [Code.BELOW_BAND.warning(f"{message} {cause}", action)]
    return verdict, []


_ABOVE_BAND_ADVICE = (
    "That is more often a timer that misses a part of the step, or too high a token count, than "
    "a faster job.",
    "Check that the step time includes the data loader and the optimizer, and that padding is "
    "not counted as tokens.",
)


def _below_band_advice(share_of_band: float, devices: int) -> tuple[str, str]:
    """The likely cause and the action, by the MFU's share of the band's lower end.

    On H100, whose band begins at 35%, 30% means one fault and 20% several. The cuts lie between.
    """
    if share_of_band < 25 / 35 and devices > _DEVICES_PER_NODE:
        return (
            "A gap this wide usually means several faults at once. On several nodes, it points "
            "first to the parallel layout and the topology.",
            "Keep tensor parallelism inside a node, check the links between nodes, and compare "
            "with the MFU on one node. Then profile, before adding GPUs.",
        )
    if share_of_band < 25 / 35:
        cause = "A gap this wide usually means several faults at once."
    elif share_of_band < 32.5 / 35:
        cause = "A gap like this usually means one findable fault."
    else:
        cause = "Something small is probably holding it back."
    return cause, (
        "Profile before adding GPUs. Look at the data loader, communication that is not "
        "overlapped, a small micro-batch, and recompute."
    )


def _reasons_for_no_band(run: Run, family: str) -> list[str]:
    """The ways in which the run is unlike those that the bands come from."""
    model, hardware = run.model, run.hardware
    if hardware.device == "cpu":
        return ["a CPU"]
    params, active = model.params or 0, model.active_params or 0
    trainable = model.trainable_params
    step_tokens = (run.speed.tokens_per_s_per_device or 0) * (run.speed.step_time_s or 0)
    pass_tokens = (run.speed.micro_batch or 0) * (run.seq_len or 0)
    reasons = {
        hardware.device_name or "an unnamed device": family not in _BANDS,
        model.phase: model.phase not in ("train", "unknown"),
        "a model of unknown size": model.origin == "trace" and not params,
        "a mixture of experts (MoE)": 0 < active < (params or float("inf")),
        "long context (over 8,192 tokens)": (run.seq_len or 0) > LONGEST_BAND_SEQUENCE,
        "a small model (under 6B parameters)": 0 < params < _LEAST_BAND_PARAMS,
        "a small batch (under 2,048 tokens a device)": _is_small(step_tokens),
        "a small batch (a micro-batch under 2,048 tokens)": _is_small(pass_tokens)
        and not _is_small(step_tokens),
        f"{hardware.dtype} matmuls": hardware.dtype not in ("bf16", "fp16"),
        "a partly frozen model": trainable is not None and trainable < 0.99 * params,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _is_small(device_tokens: float) -> bool:
    return 0 < round(device_tokens, 6) < _LEAST_TOKENS_PER_DEVICE


def _above_peak(name: str, value: float, run: Run) -> tuple[Verdict, list[Finding]]:
    message = f"{name} is {percent(value)}, but no device can exceed its peak."
    options = "--num-devices, --dtype and --active-params"
    if run.speed_source == "profile":
        options = f"--phase, --steps, {options}"
    finding = Code.ABOVE_PEAK.error(
        message=f"{message} An input is wrong: usually the number of devices, the precision, "
        "total parameters given for an MoE, or tokens counted more than once.",
        action=f"Check {options}, and that the tokens and the time belong to the same steps.",
    )
    verdict = Verdict(status="above-peak", message=message, convention=run.flops.convention)
    return replace(verdict, finding_code=finding.code), [finding]
