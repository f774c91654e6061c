"""Whether a figure is good, where published runs give something to judge it by."""

from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.peak import Peak
from flopsight.core.quantities import percent
from flopsight.reports.result import Report, Verdict

# What well-tuned large dense training reaches, by the first word of a catalogue id. The 800s are
# the same chips with slower links.
_BANDS = {"h100": (0.35, 0.45), "h800": (0.35, 0.45), "a100": (0.50, 0.60), "a800": (0.50, 0.60)}
_LEAST_PARAMS = 6e9
_NODE = 8
LONGEST_SEQUENCE = 8192
_LEAST_TOKENS_PER_DEVICE = 2048


def judge(report: Report, peak: Peak | None) -> tuple[Verdict, list[Finding]]:
    if report.mfu is None or peak is None:
        return Verdict(status="not-judged", message="There is no MFU to judge."), []
    if max(report.mfu, report.hfu or 0) > 1:
        return _above_peak(report, report.mfu)
    family = (report.device or "").partition("-")[0]
    if reasons := _outside_the_band(report, family):
        message = (
            "The published bands are for large dense 16-bit training on H100 and A100. They do "
            f"not apply to {' or '.join(reasons)}."
        )
        return Verdict(status="not-judged", message=message), []

    # The bands were counted by 6nd, and against the datasheet.
    convention = "6nd" if "6nd" in report.mfu_by_convention else report.convention
    rescale = peak.flops_per_s / peak.by_dtype.get(peak.dtype, peak.flops_per_s)
    mfu = report.mfu_by_convention.get("6nd", report.mfu) * rescale
    low, high = band = _BANDS[family]
    side = "below" if round(mfu, 3) < low else "above" if round(mfu, 3) > high else "within"
    basis = "by 6nd" if convention == "6nd" else "as given (the band is by 6nd)"
    against = " against the datasheet peak" * (abs(rescale - 1) > 0.01)
    message = (
        f"{percent(mfu)} {basis}{against} is {side} the {low:.0%} to {high:.0%} that well-tuned "
        f"large dense training reaches on {family.upper()}."
    )
    verdict = Verdict(status=f"{side}-band", message=message, convention=convention, band=band)
    if side == "within":
        return verdict, []
    cause, action = _ABOVE if side == "above" else _below(mfu / low, report.num_devices or 1)
    code = Code.ABOVE_BAND if side == "above" else Code.BELOW_BAND
    return verdict, [code.warning(f"{message} {cause}", action)]


_ABOVE = (
    "That is more often a short timer or a generous token count than a faster job.",
    "Check that the step time includes the data loader and the optimizer, and that padding is "
    "not counted as tokens.",
)


def _below(of_band: float, devices: int) -> tuple[str, str]:
    """On H100, 30% means one fault and 20% several. The cuts lie between, in proportion."""
    if of_band < 25 / 35 and devices > _NODE:
        return (
            "A gap this wide usually means several faults at once. On several nodes, it points "
            "first to the parallel layout and the topology.",
            "Keep tensor parallelism inside a node, check the links between nodes, and set one "
            "node's MFU beside this. Then profile, before adding GPUs.",
        )
    if of_band < 25 / 35:
        cause = "A gap this wide usually means several faults at once."
    elif of_band < 32.5 / 35:
        cause = "A gap like this usually means one findable fault."
    else:
        cause = "Something small is probably holding it back."
    return cause, (
        "Profile before adding GPUs. Look at the data loader, communication that is not "
        "overlapped, a small micro-batch, and recompute."
    )


def _outside_the_band(report: Report, family: str) -> list[str]:
    if report.device == "cpu":
        return ["a CPU"]
    params, active = report.params or 0, report.active_params or 0
    per_device = (report.tokens_per_step or float("inf")) / (report.num_devices or 1)
    per_pass = (report.micro_batch or 0) * (report.seq_len or 0) or float("inf")
    trainable = report.trainable_params
    reasons = {
        report.device_name or "an unnamed device": family not in _BANDS,
        report.phase: report.phase not in ("train", "unknown"),
        "a model of unknown size": report.origin == "trace" and not params,
        "a mixture of experts (MoE)": 0 < active < (params or float("inf")),
        "long context (over 8,192 tokens)": (report.seq_len or 0) > LONGEST_SEQUENCE,
        "a small model (under 6B parameters)": 0 < params < _LEAST_PARAMS,
        "a small batch (under 2,048 tokens a device)": (
            min(per_device, per_pass) < _LEAST_TOKENS_PER_DEVICE
        ),
        f"{report.dtype} matmuls": report.dtype not in ("bf16", "fp16"),
        "a partly frozen model": trainable is not None and trainable < 0.99 * params,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _above_peak(report: Report, mfu: float) -> tuple[Verdict, list[Finding]]:
    name, value = ("MFU", mfu) if mfu > 1 else ("HFU", report.hfu or 0)
    message = f"{name} is {percent(value)}, but no device can exceed its peak."
    finding = Code.ABOVE_PEAK.error(
        message=f"{message} An input is wrong: usually the number of devices, the precision, "
        "total parameters given for an MoE, or tokens counted more than once.",
        action="Check --num-devices, --dtype and --active-params, and that the tokens and the "
        "time belong to the same steps.",
    )
    return Verdict(status="above-peak", message=message, convention=report.convention), [finding]
