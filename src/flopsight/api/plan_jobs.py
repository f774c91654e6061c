"""The job that `plan` is asked about, from a model, a workload and a device."""

from typing import NamedTuple

from flopsight.analysis.benchmark_findings import check_device, with_benchmarks
from flopsight.analysis.plan_request import PlanRequest, Scoring
from flopsight.analysis.planned_run import assumed_shape, shape_by_size, usual_batch, whole_batch
from flopsight.api.given_model import GivenModel
from flopsight.api.hardware_options import HardwareOptions
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core.errors import InputError
from flopsight.core.layout import JobSetup
from flopsight.core.ledger import Ledger
from flopsight.core.links import MeasuredRing
from flopsight.core.measures import PADDED, TOKENS
from flopsight.core.peak import Peak
from flopsight.core.quantities import plural, short, si
from flopsight.core.shape import TransformerShape
from flopsight.core.workload import Workload
from flopsight.counting.flop_totals import count_flops, peak_for_ledger
from flopsight.hardware.catalogue import catalogue, find
from flopsight.hardware.device import Device
from flopsight.planner.calibration import with_measured_ring
from flopsight.planner.constraints import check_setup
from flopsight.planner.job import TrainingJob, describe_job
from flopsight.reports.results.benchmark import Benchmark


class Measurements(NamedTuple):
    """What was measured of the device and its links, apart from any job."""

    benchmarks: tuple[Benchmark, ...]
    rings: tuple[MeasuredRing, ...]

    def apply(self, job: TrainingJob) -> TrainingJob:
        check_device(self.benchmarks, job.cluster.device.id)
        job = with_benchmarks(job, self.benchmarks)
        for ring in self.chosen_rings():
            job = with_measured_ring(job, ring)
        return job

    def chosen_rings(self) -> list[MeasuredRing]:
        """One test within a node, and one across nodes.

        Of several, the largest counts, then a ring's before an all-reduce, and then the slowest.
        """
        ordered = sorted(
            self.rings, key=lambda ring: (ring.ranks, not ring.is_all_reduce, -ring.bytes_per_s)
        )
        by_link = {ring.nodes > 1: ring for ring in ordered}
        return [by_link[crosses_nodes] for crosses_nodes in sorted(by_link)]


def count_job(
    model: GivenModel,
    workload_options: WorkloadOptions,
    hardware: HardwareOptions,
    setup: JobSetup,
    measurements: Measurements,
    *,
    convention: str | None,
    num_devices: int,
    global_batch: int | None,
    step_tokens: int | None,
) -> PlanRequest:
    """With --lengths, the job's sequences are the rows that hold them."""
    workload = model.workload(workload_options)
    ledger = model.ledger(workload)
    shape = ledger.shape or _usual_shape(ledger)
    assumptions = [] if ledger.shape else [assumed_shape(shape)]
    counts = workload.counts(ledger.measures())
    flops = count_flops(ledger, counts, convention)
    seq_len = max(span.new for span in workload.rows)
    batch = batch_of(global_batch, step_tokens, seq_len)
    if batch is None:
        batch = usual_batch(seq_len, num_devices, setup)
        assumptions.append(f"a global batch of {batch:,}")
    elif step_tokens and batch * seq_len != step_tokens:
        assumptions.append(f"{short(step_tokens)} tokens rounded to {plural(batch, 'sequence')}")

    device, peak = planned_device(hardware, measurements)
    job = checked_job(shape, device, setup, peak.dtype, seq_len, batch, num_devices)
    if peak.basis == "user":
        job = job.under_peak(peak.flops_per_s)
    if sum(workload.spans.values()) > sum(workload.rows.values()):
        job = job._replace(packed_keys=_packed_keys(shape, workload))
    assert flops.convention and flops.model_flops
    scoring = Scoring(
        model=ledger,
        convention=flops.convention,
        flops_per_token=flops.model_flops / counts[PADDED + TOKENS],
        attention_share=flops.share_by_group.get("attention_core", 0),
        peak=peak_for_ledger(peak, ledger, counts),
    )
    return PlanRequest(
        job=measurements.apply(job),
        setup=setup,
        scoring=scoring,
        assumptions=[*assumptions, *cluster_assumptions(job, setup, measurements)],
        findings=[*flops.findings, *peak.findings],
        is_shape_assumed=ledger.shape is None,
    )


def _packed_keys(shape: TransformerShape, workload: Workload) -> dict[str, float]:
    masks = {kind.attention.mask for kind in shape.kinds if kind.attention}
    counts = workload.counts(masks)
    return {mask: counts[mask] / counts[PADDED + TOKENS] for mask in masks}


def _usual_shape(ledger: Ledger) -> TransformerShape:
    """A model that was traced is taken for a usual transformer only if it has attention."""
    has_attention = any(term.group == "attention_core" for term in ledger.terms)
    is_one_stack = ledger.origin == "params" or (ledger.origin == "traced" and has_attention)
    shape = shape_by_size(ledger) if is_one_stack else None
    if shape is None:
        raise InputError(
            f"a plan covers a transformer with one stack of layers, and {ledger.name} is not one. "
            "For a rough plan, give its size with --params."
        )
    return shape


def batch_of(global_batch: int | None, step_tokens: int | None, seq_len: int) -> int | None:
    if global_batch and step_tokens:
        raise InputError("--global-batch and --tokens each give the size of a step. Leave out one.")
    return whole_batch(step_tokens / seq_len) if step_tokens else global_batch


def planned_device(hardware: HardwareOptions, measurements: Measurements) -> tuple[Device, Peak]:
    name = hardware.device
    if name is None and measurements.benchmarks:
        name = measurements.benchmarks[-1].device
    if name is None:
        raise InputError(
            "no device was given. Give --device, such as h100. A device that `flopsight devices` "
            "does not list needs a --devices-file with its memory and its bandwidth."
        )
    peak = None if str(name).lower() == "cpu" else hardware._replace(device=name).peak()
    if peak is None or peak.device in (None, "cpu"):
        raise InputError("a plan is for accelerators, not for a CPU. Give --device.")
    assert peak.device
    device = find(peak.device, catalogue(hardware.devices_file))
    if peak.dtype not in device.peak_flops_per_s or peak.dtype == "fp64":
        raise InputError(f"{device.name} has no peak for training in {peak.dtype}. Change --dtype.")
    return device, peak


def checked_job(
    shape: TransformerShape,
    device: Device,
    setup: JobSetup,
    dtype: str,
    seq_len: int,
    global_batch: int,
    num_devices: int,
) -> TrainingJob:
    check_setup(setup, shape, num_devices=num_devices, seq_len=seq_len, global_batch=global_batch)
    return describe_job(
        shape,
        device,
        setup,
        dtype=dtype,
        seq_len=seq_len,
        global_batch=global_batch,
        num_devices=num_devices,
    )


def cluster_assumptions(job: TrainingJob, setup: JobSetup, measured: Measurements) -> list[str]:
    cluster = job.cluster
    assumptions = []
    if not cluster.device.bandwidth_bytes_per_s:
        assumptions.append(f"a memory bandwidth of {si(job.chip.bytes_per_s, 'B/s')}")
    for ring in measured.chosen_rings():
        assumptions.append(
            f"a collective bandwidth of {si(ring.bytes_per_s, 'B/s')}, as nccl-tests measured on "
            f"{ring.ranks} ranks in {plural(ring.nodes, 'node')}"
        )
    is_network_known = setup.network_bytes_per_s or any(ring.nodes > 1 for ring in measured.rings)
    if job.num_devices > cluster.linked_devices and not is_network_known:
        whose = "typical of such a node" if cluster.device.network_bytes_per_s else "a guess"
        assumptions.append(f"a network of {si(cluster.network_bytes_per_s, 'B/s')}, {whose}")
    return assumptions
