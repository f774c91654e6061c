"""A training log, read and scored. The options of `report` fill in what it does not say."""

from collections.abc import Sequence
from dataclasses import replace

from flopsight.analysis.attached_evidence import AttachedEvidence
from flopsight.analysis.log_audit import unexplained_ratio
from flopsight.analysis.logged_work import LoggedWork, with_unseen_work
from flopsight.analysis.run import Run
from flopsight.analysis.runs.log import LogUnits, run_from_log, steady_run
from flopsight.api.counters import common_device
from flopsight.api.given_model import GivenModel
from flopsight.api.logs.doubtful_signs import with_doubtful_objective, with_doubtful_precision
from flopsight.api.logs.fine_tuning import with_frozen_weights
from flopsight.api.logs.model import logged_model
from flopsight.api.logs.options import ask_for_options, disagreements, missing_options
from flopsight.api.logs.units import differ, log_units, sequence_length
from flopsight.api.report_options import ReportOptions
from flopsight.api.trace_peak import trace_peak
from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import Ledger
from flopsight.core.measures import PADDED, TOKENS, Counts
from flopsight.core.peak import Peak, blend_peaks
from flopsight.core.quantities import percent
from flopsight.core.workload import Workload
from flopsight.counting.flop_totals import MOST_UNCERTAINTY
from flopsight.hardware.catalogue import catalogue, find_printed_name
from flopsight.sources.logs import runs
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.runs import LoggedRun
from flopsight.sources.text_blocks import TextInput

_WHOLE_RANKS_TOLERANCE = 0.003
_PRECISION_NOT_GIVEN = Code.LOG_PRECISION.warning(
    message="The log does not give the precision, so the bf16 peak is used. Most of MLPerf's "
    "submissions use FP8 or FP4, against whose peaks the MFU is a half or a quarter of this.",
    action="Give --dtype.",
)


def read_run(
    texts: Sequence[TextInput], options: ReportOptions, is_compared: bool
) -> tuple[LoggedRun, list[Finding]]:
    """The run that --run picks from a log, or else its latest."""
    from flopsight.sources.logs import column_names
    from flopsight.sources.logs.read import read_log

    columns = column_names.parse(options.columns)
    log = read_log(texts, columns, options.run_number, optional_columns=is_compared)
    return runs.choose_run(log, None if log.chosen else options.run_number)


def score_log(
    logged: LoggedRun,
    evidence: AttachedEvidence,
    options: ReportOptions,
    findings: list[Finding],
    is_compared: bool,
) -> Run:
    """The log's run. If it lacks what an MFU needs, it is refused, or compared by its speed."""
    if options.plain_steps:
        logged = logged.with_plain_steps()
    logged, growth_findings = runs.at_final_batch(logged)
    settings = logged.settings
    seq_len = sequence_length(logged, options)
    devices = options.num_devices or settings.devices
    if not devices and evidence.profile and evidence.profile.world_size > 1:
        devices = evidence.profile.world_size
    units = log_units(logged, options, devices, seq_len)
    logged = runs.without_doubtful_steps(logged, units.scale)

    model = options.model if options.model.is_known else logged_model(logged, units)
    work = LoggedWork(ledger=Ledger(origin="log"), sample=Workload().counts(()))
    if model:
        work = _count_work(model, logged, options, seq_len, devices)
        units = _with_units_by_flops(units, work, logged, options, seq_len)
    peak = _peak(settings, options, evidence)

    overrides = list(disagreements(settings, options, work.ledger, peak))
    findings = [*findings, *growth_findings, *overrides]
    if missing := missing_options(logged, units, model, peak, seq_len, options):
        message = ask_for_options(logged, missing)
        if not is_compared:
            raise InputError(message)
        action = "Give those options to compare MFU too."
        findings.append(Code.LOG_INCOMPLETE.info(message=message, action=action))

    steady = steady_run(logged, units, work.ledger, work.sample, peak, options.convention)
    if model and model.has_layers and not (options.model.is_known or overrides):
        work = _checked_against_printed_rate(work, unexplained_ratio(units.printed(logged), steady))
    if peak and not options.hardware.dtype:
        work = _with_uncertain_precision(work, settings, peak)
        work = with_doubtful_precision(work, settings, peak)
        peak, precision_findings = _peak_of_32_bit_training(peak, steady)
        findings += precision_findings
        if settings.is_usually_low_precision and not settings.dtype:
            findings.append(_PRECISION_NOT_GIVEN)
    run = run_from_log(
        logged,
        units,
        ledger=work.ledger,
        sample=work.sample,
        bounds=work.bounds,
        peak=peak,
        convention=options.convention,
        findings=[*findings, *work.findings],
        evidence=evidence,
    )
    return replace(run, has_generation=settings.objective == "rl")


def _count_work(
    model: GivenModel,
    logged: LoggedRun,
    options: ReportOptions,
    seq_len: int | None,
    devices: int | None,
) -> LoggedWork:
    """A step's work, by the log's word on how the job trains wherever the user gave none."""
    workload = _workload(model, options, logged.settings, seq_len)
    ledger = model.ledger(workload)
    work = LoggedWork(ledger=ledger, sample=workload.counts(ledger.measures()))
    user_gave_frozen_weights = (
        options.workload.lora_rank or options.workload.frozen_layers is not None
    )
    # The rules of thumb, and the frameworks' own, charge frozen weights in full.
    charges_all = options.convention not in (None, "exact", "unmasked")
    if not (user_gave_frozen_weights or charges_all) and workload.phase == "train":
        work = with_frozen_weights(work, model, workload, logged.settings, devices)
    return with_doubtful_objective(with_unseen_work(work, logged), logged.settings)


def _workload(
    model: GivenModel, options: ReportOptions, settings: LoggedSettings, seq_len: int | None
) -> Workload:
    given, architecture = options.workload, model.architecture
    recompute = given.recompute
    if recompute is None and settings.recompute != "unknown":
        recompute = settings.recompute
    mtp = given.mtp or bool(settings.mtp and architecture and architecture.mtp_depth)
    dtypes = given.component_dtype
    has_experts = architecture and any(part.group == "experts" for part, _ in architecture.parts())
    if settings.expert_dtype and has_experts and not (dtypes or options.hardware.dtype):
        dtypes = {"experts": settings.expert_dtype}
    return model.workload(
        given._replace(seq_len=seq_len, recompute=recompute, mtp=mtp, component_dtype=dtypes)
    )


def _with_units_by_flops(
    units: LogUnits,
    work: LoggedWork,
    logged: LoggedRun,
    options: ReportOptions,
    seq_len: int | None,
) -> LogUnits:
    """Adds the tokens or the devices that follow from a framework's own count of FLOPs."""
    step_flops = logged.settings.step_flops
    sample_flops = work.ledger.flops("hf-trainer", work.sample)
    if step_flops and sample_flops and units.tokens is None:
        # The Trainer charges every position alike, so its total gives their number.
        step_tokens = round(step_flops / sample_flops * work.sample[PADDED + TOKENS])
        units = log_units(logged, options, units.devices, seq_len, step_tokens)
    if logged.log.rule == "nanogpt" and options.num_devices is None:
        ranks = _nanogpt_ranks(logged, units, work.ledger, work.sample)
        units = replace(units, devices=ranks or units.devices)
    return units


def _nanogpt_ranks(
    logged: LoggedRun, units: LogUnits, ledger: Ledger, sample: Counts
) -> int | None:
    """nanoGPT prints no world size, but its MFU is that of one rank, by a known rule and peak."""
    settings = logged.settings
    flops = ledger.flops("nanogpt", sample)
    seconds_at_peak = logged.median("mfu_s")
    if not (flops and seconds_at_peak and units.tokens and settings.peak and settings.tokens):
        return None
    ranks = flops / sample["tokens"] * units.tokens / seconds_at_peak / settings.peak
    # A file may hold one machine's ranks alone.
    if round(ranks) and not differ(ranks, round(ranks), _WHOLE_RANKS_TOLERANCE):
        return round(ranks)
    return None


def _peak(
    settings: LoggedSettings, options: ReportOptions, evidence: AttachedEvidence
) -> Peak | None:
    """The device is the user's, the log's, the counters', a benchmark's, or else the traces'."""
    hardware = options.hardware._replace(dtype=options.hardware.dtype or settings.dtype)
    device = hardware.device
    if not device and settings.device:
        entry = find_printed_name(settings.device, catalogue(hardware.devices_file))
        device = entry.id if entry else None
    elif not device:
        device = common_device(evidence.counters, options) if evidence.counters else None
        if device is None and options.benchmarks:
            device = options.benchmarks[-1].device
    hardware = hardware._replace(device=device)
    if hardware.names_device:
        peak = hardware.peak()
        return peak if options.hardware.dtype else _with_bf16_layers(peak, settings)
    if evidence.profile:
        return trace_peak(evidence.profile, hardware).peak
    return None


def _with_bf16_layers(peak: Peak, settings: LoggedSettings) -> Peak:
    """Blends a low precision's peak with bf16's, by the share of the layers that stay in that."""
    share = settings.bf16_layer_share
    if not share or peak.dtype not in ("fp8", "fp4") or peak.basis == "user":
        return peak
    return blend_peaks(peak, {peak.dtype: 1 - share, "bf16": share}, peak.by_dtype)


def _checked_against_printed_rate(work: LoggedWork, ratio: float | None) -> LoggedWork:
    """Widens the bounds to the framework's own count, if that is `ratio` times any of ours."""
    if ratio is None or abs(ratio - 1) <= MOST_UNCERTAINTY:
        return work
    finding = Code.LOG_MISREAD.warning(
        message=f"The log's own FLOP rate is {ratio:.2f} times what the model in its header gives, "
        "so the model, the sequence length or the devices may not be what the header seems to say. "
        "The range covers both counts.",
        action="Give --model, and check --seq-len and --num-devices.",
    )
    return work.with_uncertainty((min(1, ratio), max(1, ratio)), finding)


def _with_uncertain_precision(work: LoggedWork, settings: LoggedSettings, peak: Peak) -> LoggedWork:
    """If only the experts are in low precision, a model's size does not say what share they are."""
    expert_peak = peak.by_dtype.get(settings.expert_dtype or "")
    if work.ledger.terms or not expert_peak or expert_peak <= peak.flops_per_s:
        return work
    finding = Code.LOG_PRECISION.warning(
        message=f"The experts run in {settings.expert_dtype} and the rest in {peak.dtype}, and "
        "their share of the work is not known. The range covers both peaks.",
        action="Give --model.",
    )
    return work.with_uncertainty((peak.flops_per_s / expert_peak, 1), finding)


def _peak_of_32_bit_training(peak: Peak, steady: Run) -> tuple[Peak, list[Finding]]:
    """The peak, and advice to use 16 bits. Only a job's speed can show that TF32 is on."""
    half_peak, tf32_peak = peak.by_dtype.get("bf16"), peak.by_dtype.get("tf32")
    half_mfu = steady.mfu_against(half_peak)
    if peak.dtype not in ("fp32", "tf32") or not half_mfu or (half_peak or 0) <= peak.flops_per_s:
        return peak, []
    message = f"The job trains in float32, and reaches {percent(half_mfu)} of the bf16 peak."
    action = "Train in bf16, as with Megatron's --bf16."
    if peak.dtype == "fp32" and tf32_peak and peak.basis != "user":
        if (steady.mfu or 0) > 1:
            message += (
                " It is faster than plain fp32 can be, so TF32 is on, and the TF32 peak is used."
            )
            peak = replace(peak, dtype="tf32", flops_per_s=tf32_peak, sustained_flops_per_s=None)
        else:
            action += " If TF32 is on, as it is in NVIDIA's containers, give --dtype tf32."
    return peak, [Code.FP32_TRAINING.warning(message, action)]
