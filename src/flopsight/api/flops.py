"""The itemised count of a model."""

from dataclasses import replace
from typing import Any

from flopsight.analysis.utilisation import caveats, choose, flops_by_convention, per_token, shown
from flopsight.api.subject import Subject, split_options
from flopsight.core import quantities
from flopsight.core.dtypes import dtype_name
from flopsight.core.finding import Finding, by_severity
from flopsight.core.ledger import Ledger, rate_of, total
from flopsight.core.measures import PADDED, SEQUENCES, TOKENS, Counts
from flopsight.core.quantities import Quantity, optional
from flopsight.core.result import Count, Entry
from flopsight.core.workload import Workload
from flopsight.models.frameworks import convention_name

_USUAL_SEQ_LEN = 4096


def flops(
    model: object = None,
    *,
    batch: Quantity | None = None,
    dtype: str | None = None,
    convention: str | None = None,
    **options: Any,
) -> Count:
    """What `flopsight flops` prints. Every option of the command is a keyword of the same name.

    `model` is a torch module, a config, a path, a Hub id or a built-in name. `options` describe
    the model (`layers=`, ...) and the workload (`seq_len=`, `phase=`, ...). Bad input raises
    `InputError`.
    """
    asked = None if convention is None else convention_name(convention)
    size = optional(quantities.count, batch, "--batch") or 1
    model_options, workload_options = split_options(options)
    subject = Subject(model, model_options)
    workload = workload_options.workload(subject.model, size)
    findings = []
    if not workload.spans and (subject.source or subject.model):
        limit = subject.source.max_len if subject.source else None
        seq_len = min(limit or _USUAL_SEQ_LEN, _USUAL_SEQ_LEN)
        workload = replace(workload_options, seq_len=seq_len).workload(subject.model, size)
        findings.append(_assumed_length(seq_len, workload))

    ledger = subject.ledger(workload)
    counts = workload.counts(ledger.measures())
    count = _count(ledger, counts, workload, asked, dtype and dtype_name(dtype))
    return replace(count, findings=by_severity([*count.findings, *findings]))


def _assumed_length(seq_len: int, workload: Workload) -> Finding:
    option = "--context" if workload.phase == "decode" else "--seq-len"
    return Finding(
        code="seq-len-assumed",
        severity="info",
        message=f"No length was given, so attention is counted at {seq_len:,} tokens.",
        action=f"Give {option} for your own job's figure.",
    )


def _count(
    ledger: Ledger, counts: Counts, workload: Workload, asked: str | None, dtype: str | None
) -> Count:
    convention = choose(ledger, counts, asked)
    assert convention is not None
    by_convention = flops_by_convention(ledger, counts)
    own, tokens = by_convention[convention], int(counts.get(TOKENS, 0))
    sequences = int(counts.get(SEQUENCES, 1))
    again = ledger.recompute_flops(convention, counts)
    each = tokens or sequences

    def entries() -> list[Entry]:
        costs = ((term, total([rate_of(term, convention)], counts) or 0) for term in ledger.terms)
        return [
            Entry(
                component=term.component,
                group=term.group,
                pass_=term.stage,
                dtype=term.dtype or dtype,
                flops=int(cost),
                flops_per_token=per_token(cost, each),
            )
            for term, cost in costs
            if cost
        ]

    cached = any(span.past for span in workload.spans)
    decoding = workload.phase == "decode"
    return Count(
        model=ledger.name,
        origin=ledger.origin,
        phase=ledger.phase,
        params=ledger.params,
        active_params=ledger.active_params,
        trainable_params=ledger.trainable_params,
        convention=convention,
        seq_len=max((span.new for span in workload.rows or workload.spans), default=None),
        context=(
            max(span.past + decoding for span in workload.spans)
            if cached or (decoding and workload.spans)
            else None
        ),
        sequences=sequences,
        tokens=tokens,
        padded_tokens=int(counts.get(PADDED + TOKENS, 0)),
        model_flops=int(own),
        model_flops_per_token=per_token(own, each),
        recompute=ledger.recompute,
        hardware_flops_per_token=None if again is None else per_token(own + again, each),
        flops_per_token_by_convention={
            name: per_token(by_convention[name], each) for name in shown(by_convention, convention)
        },
        entries=tuple(entries()),
        gaps=ledger.gaps,
        findings=tuple(caveats(ledger, convention, asked)),
    )
