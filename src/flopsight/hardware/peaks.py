"""Choosing the peak to divide by, and noticing when it is the wrong one."""

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.peak import Peak
from flopsight.core.quantities import figures
from flopsight.hardware import catalogue
from flopsight.hardware.device import Device, LocalDevice

# Parts whose datasheets lead with a 2:4-sparse figure, for a peak that comes with no device.
_SPARSE_HEADLINES = ("h100-sxm", "h100-pcie", "h100-nvl", "a100-sxm-80", "b200", "gb200", "mi300x")
_PEAK_TOLERANCE = 0.012


def identify(local: LocalDevice, devices: tuple[Device, ...]) -> tuple[Device, list[Finding]]:
    """The catalogue entry for a detected card. Aliases play no part: they are for people."""
    from flopsight.hardware import mig

    matches = catalogue.by_driver_name(local.name, devices, local.sm_count)
    if not matches and (mig_slice := mig.parse_name(local.name)):
        card, _ = identify(LocalDevice(name=mig_slice.card), devices)
        return mig.slice_of(card, mig_slice._replace(sm_count=local.sm_count)), []
    if not matches:
        raise catalogue.unknown_device_error(local.name, devices)
    device = matches[0] if len(matches) == 1 else catalogue.find(local.name, devices)
    if not (local.sm_count and device.sm_count) or local.sm_count == device.sm_count:
        return device, []
    return device, [
        Code.SM_COUNT_MISMATCH.warning(
            message=f"This {local.name} has {local.sm_count} SMs, but the catalogue's {device.id} "
            f"has {device.sm_count}. It is probably a partition or another variant, so the "
            "catalogue's peak is not this card's.",
            action="Give its own peak with --peak-tflops. At the same clock that is "
            f"{local.sm_count / device.sm_count:.3f} of the catalogue's.",
        )
    ]


def default_dtype(device: Device | None) -> str:
    """bf16, or fp16 on a device that has only that. No other dtype is ever assumed."""
    if device is None or "bf16" in (*device.peak_flops_per_s, *device.unpublished):
        return "bf16"
    return "fp16" if "fp16" in device.peak_flops_per_s else "bf16"


def rate(device: Device, dtype: str) -> float:
    """The dense peak in FLOP/s. It is an error if the device has none for this dtype."""
    if dtype in device.peak_flops_per_s:
        return device.peak_flops_per_s[dtype]
    choose = f"Choose --dtype from {', '.join(device.peak_flops_per_s)}"
    if dtype in device.unpublished:
        raise InputError(
            f"{device.name} has no published peak for {dtype}. {choose}, or give a peak with "
            "--peak-tflops."
        )
    if dtype == "fp64" and device.basis != "user":
        raise InputError("the catalogue has no fp64 peaks. Give one with --peak-tflops.")
    if device.basis == "user":
        raise InputError(
            f"the devices file gives {device.name} no {dtype} peak. Add one there, or choose "
            f"--dtype from {', '.join(device.peak_flops_per_s)}."
        )
    raise InputError(f"{device.name} has no native {dtype}. {choose}.")


def datasheet_peak(device: Device, dtype: str | None, findings: list[Finding]) -> Peak:
    dtype = dtype or default_dtype(device)
    flops_per_s = rate(device, dtype)
    findings = list(findings)
    if dtype in device.unverified:
        findings.append(
            Code.UNVERIFIED_PEAK.warning(
                message=f"No source confirms the {dtype} peak of {device.name}.",
                action="Check it against the vendor's datasheet; --peak-tflops overrides it.",
            )
        )
    if device.note:
        findings.append(
            Code.DEVICE_NOTE.info(message=f"One device here is {device.name}.", action=device.note)
        )
    return Peak(
        device=device.id,
        device_name=device.name,
        dtype=dtype,
        flops_per_s=flops_per_s,
        basis=device.basis,
        source=device.source,
        sustained_flops_per_s=device.sustained_flops_per_s.get(dtype),
        by_dtype=dict(device.peak_flops_per_s),
        findings=tuple(findings),
    )


def user_peak(
    flops_per_s: float, device: Device | None, label: str | None, dtype: str | None
) -> Peak:
    """The user's own figure. It is used as given, with a finding if it looks sparse."""
    dtype = dtype or default_dtype(device)
    if device and device.basis != "user" and dtype not in (*device.unpublished, "fp64"):
        rate(device, dtype)  # Raises if the device cannot run this dtype.
    return Peak(
        device=device.id if device else None,
        device_name=device.name if device else label,
        dtype=dtype,
        flops_per_s=flops_per_s,
        basis="user",
        source="given by the user",
        sustained_flops_per_s=device.sustained_flops_per_s.get(dtype) if device else None,
        by_dtype=dict(device.peak_flops_per_s) if device else {},
        findings=tuple(_sparse_findings(flops_per_s, device, label, dtype)),
    )


def _sparse_findings(
    flops_per_s: float, device: Device | None, label: str | None, dtype: str
) -> list[Finding]:
    """A warning if a user's peak is twice a dense one, as a datasheet's sparse figure is."""

    def near(candidate: Device, factor: int) -> bool:
        dense = candidate.peak_flops_per_s.get(dtype)
        return dense is not None and abs(flops_per_s / (factor * dense) - 1) < _PEAK_TOLERANCE

    candidates = [device] if device else []
    if device is None and label is None:
        known = catalogue.catalogue()
        if not any(near(other, 1) for other in known):
            candidates = [catalogue.find(name, known) for name in _SPARSE_HEADLINES]
    for candidate in candidates:
        if near(candidate, 2):
            dense = figures(candidate.peak_flops_per_s[dtype] / 1e12)
            return [
                Code.SPARSE_PEAK.warning(
                    message=f"{figures(flops_per_s / 1e12)} TFLOP/s is twice the dense {dtype} "
                    f"peak of {candidate.name}. Datasheets quote that figure for 2:4 sparsity, "
                    "which dense models do not use, so this MFU is half the true one.",
                    action=f"Use --peak-tflops {dense}, or --device {candidate.id} alone.",
                )
            ]
    return []
