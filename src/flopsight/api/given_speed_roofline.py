"""An inference speed that the user typed, set against its roofline."""

from dataclasses import replace

from flopsight.analysis import roofline_verdict
from flopsight.analysis.run import Run
from flopsight.api.memory_options import devices_per_copy
from flopsight.core.device_bytes import StorageBits
from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.core.measures import Span
from flopsight.core.peak import DeviceMemory
from flopsight.core.workload import Workload
from flopsight.planner.roofline import RooflineModel

# With no length, a prompt is taken to be long enough for arithmetic to be its bound.
_LONG_PROMPT = 4096


def with_roofline(
    run: Run,
    workload: Workload,
    *,
    storage: StorageBits,
    memory: DeviceMemory | None,
    ledger: Ledger,
    given_tp: int | None,
    given_batch: int | None,
) -> Run:
    """The run with its MBU and its ceiling. `ledger` is the run's model, with its bytes."""
    is_decode = workload.phase == "decode"
    devices = run.hardware.num_devices or 1
    step_tokens = run.speed.tokens_per_step
    tp = devices_per_copy(given_tp, devices, ledger)
    if memory is None:
        return replace(run, findings=(*run.findings, roofline_verdict.NO_BANDWIDTH))
    if is_decode and not step_tokens:
        return replace(run, findings=(*run.findings, roofline_verdict.NO_BATCH))
    assert run.hardware.peak and ledger.footprint and run.mfu is not None
    roof = RooflineModel(
        ledger=ledger,
        storage=storage,
        tp=tp,
        flops_per_s=run.hardware.peak.flops_per_s,
        memory=memory,
        convention=run.flops.convention,
    )
    assumptions = [*ledger.footprint.assumptions]
    if devices > 1 and given_tp is None:
        assumptions.append(
            f"The {devices:,} devices share one copy of the model. If not, give --tp."
        )
    if not workload.spans and ledger.footprint.caches:
        assumptions.append(
            f"The KV cache is empty. If not, give {'--context' if is_decode else '--seq-len'}."
        )
    if is_decode and given_batch is None:
        assumptions.append(
            f"A step generates one token per sequence, so the batch is {step_tokens:,.0f}."
        )

    spans = workload.spans or {Span(1 if is_decode else int(step_tokens or _LONG_PROMPT)): 1}
    span_tokens = sum(span.new * n for span, n in spans.items())
    copies = devices / tp
    batch_scale = step_tokens / span_tokens / copies if step_tokens else 1
    if is_decode and batch_scale * span_tokens < 1:
        raise InputError(f"--batch is less than the {copies:g} copies of the model. Raise it.")
    point = roof.point(spans, batch_scale)

    batch = step_tokens if is_decode else run.speed.global_batch
    verdict, findings = roofline_verdict.judge(
        workload.phase,
        point.bound,
        run.mfu,
        point.mfu_ceiling,
        batch=batch / copies if batch else 1,
        on_cpu=run.hardware.device == "cpu",
    )
    position = roofline_verdict.RooflinePosition(
        mbu=(run.model_flops_per_s_per_device or 0) / point.intensity / memory.bytes_per_s,
        mfu_ceiling=point.mfu_ceiling,
        ceiling_share=run.mfu / point.mfu_ceiling,
        tokens_per_s_ceiling=point.tokens_per_s_ceiling * copies,
        bound=point.bound,
        bandwidth_bytes_per_s=memory.bytes_per_s,
        assumptions=tuple(assumptions),
        verdict=verdict,
        findings=(*findings, *roofline_verdict.does_not_fit_findings(point)),
    )
    return replace(
        run, roofline=position, speed=replace(run.speed, global_batch=given_batch or batch)
    )
