"""The options that a log leaves the user to give, and those that contradict it."""

from collections.abc import Iterator, Mapping

from flopsight.analysis.runs.log import LogUnits
from flopsight.api.given_model import GivenModel
from flopsight.api.logs.model import fits_all_params
from flopsight.api.logs.units import TOLERANCE, differ
from flopsight.api.options.declaration import flag
from flopsight.api.report_options import ReportOptions
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.peak import Peak
from flopsight.core.quantities import short, shorten_name
from flopsight.hardware.catalogue import catalogue, find_printed_name
from flopsight.sources.logs.log import DEVICE_TOKENS, SEQUENCES, STEPS, LoggedSettings
from flopsight.sources.logs.runs import LoggedRun

# The user's model is said to be another than the log's if their sizes are this far apart.
_OTHER_MODEL_TOLERANCE = 0.03


def missing_options(
    logged: LoggedRun,
    units: LogUnits,
    model: GivenModel | None,
    peak: Peak | None,
    seq_len: int | None,
    options: ReportOptions,
) -> dict[str, str]:
    """Each option that an MFU still needs, with a hint, which may be empty."""
    log, settings = logged.log, logged.settings
    missing = {}
    if model is None:
        missing["--model"] = _model_hint(settings)
    if peak is None:
        missing["--device"] = (
            f"{settings.device} is not in the catalogue" if settings.device else ""
        )
    if units.devices is None and log.unit != DEVICE_TOKENS:
        missing["--num-devices"] = ""
    has_batch = units.tokens or settings.sequences or settings.device_sequences
    model_would_give_batch = model is None and settings.step_flops
    if log.unit == STEPS and not (has_batch or model_would_give_batch):
        missing["--global-batch"] = "" if seq_len else "or the tokens of a step"
    if log.unit == STEPS and not units.scale:
        missing["--step-time"] = "it holds no training time"
    # Without the length there is still a figure by 6nd, so it is asked for only among others.
    uses_length = model is None or model.has_layers
    if not seq_len and (units.tokens is None or (missing and uses_length)):
        missing["--seq-len"] = ""
    counts_rows = log.unit in (SEQUENCES, STEPS) and not (settings.counted_tokens or options.tokens)
    if settings.is_multimodal and counts_rows and not options.workload.seq_len:
        missing["--seq-len"] = (
            "the mean padded length, since batches are padded only to their longest sequence"
        )
    if log.has_partial_timer and settings.objective == "rl" and (units.inferred or not units.scale):
        missing["--global-batch"] = "its timer leaves out generation"
    return missing


def _model_hint(settings: LoggedSettings) -> str:
    if settings.why_no_model:
        return f"the printed shape is not read, since {settings.why_no_model}"
    if settings.name:
        return f"the log names {shorten_name(settings.name, 80)}"
    if settings.params:
        return (
            f"the log has {short(settings.params)} parameters, but does not say how many are active"
        )
    return ""


def ask_for_options(logged: LoggedRun, missing: Mapping[str, str]) -> str:
    log = logged.log
    *others, last = (f"{option} ({hint})" if hint else option for option, hint in missing.items())
    listed = f"{', '.join(others)} and {last}" if others else last
    kind = "a table" if log.framework == "table" else f"a log of {log.framework}"
    message = f"{log.source} is {kind}, and does not say all that MFU needs. Give {listed}."
    if log.unused and log.unit == STEPS:
        names = ", ".join(repr(shorten_name(name, 40)) for name in log.unused[:8])
        message += f" Of its columns, {names} are not read; --columns can name them."
    tflops = logged.median("tflops")
    if tflops and "--model" in missing and log.unit == STEPS:
        message += (
            f" Or use the log's own FLOP rate: `flopsight calc --tflops {tflops:.4g} --device "
            "DEVICE`."
        )
    return message


def disagreements(
    settings: LoggedSettings, options: ReportOptions, ledger: Ledger, peak: Peak | None
) -> Iterator[Finding]:
    """Warnings for options that contradict the log."""
    differences = []

    def check(keyword: str, given: int | None, logged: float | None, tolerance: float) -> None:
        if given and logged and differ(given, logged, tolerance):
            noun = " parameters" if keyword == "model" else ""
            differences.append(
                f"{flag(keyword)} gives {short(given)}{noun}, but the log says {short(logged)}"
            )

    check("seq_len", options.workload.seq_len, settings.seq_len, 0)
    check("num_devices", options.num_devices, settings.devices, 0)
    check("global_batch", options.global_batch, settings.sequences, TOLERANCE)
    check("tokens", options.tokens, settings.tokens, TOLERANCE)
    if options.model.is_known:
        logged_params = settings.model.params if settings.model else settings.params
        if not logged_params and (settings.trainable_params or 0) > (ledger.params or 0):
            logged_params = settings.trainable_params
        if not (logged_params or fits_all_params(ledger.params or 0, settings)):
            logged_params = settings.all_params
        check("model", ledger.params, logged_params, _OTHER_MODEL_TOLERANCE)
    entry = find_printed_name(settings.device, catalogue(options.hardware.devices_file))
    if entry and peak and peak.device and entry.id.split("-")[0] != peak.device.split("-")[0]:
        differences.append(f"--device is {peak.device}, but the log says {entry.id}")
    if differences:
        listed = "; ".join(differences)
        yield Code.LOG_OVERRIDDEN.warning(
            message=f"The options are used, though the log says otherwise: {listed}.",
            action="Leave out an option to use the log's own value.",
        )
