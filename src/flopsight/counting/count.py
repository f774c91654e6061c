"""From a model and a workload to a ledger.

Every product costs 2 FLOPs a multiply-add going forward, and the same again for each operand that
needs a gradient. An operand needs one if it is trainable, or if something trainable feeds it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, INPUT_GRAD, RECOMPUTE, WEIGHT_GRAD, Ledger, Rate, Term
from flopsight.core.measures import TOKENS, without_mask
from flopsight.core.model import (
    INPUT,
    MEMORY,
    AttentionCore,
    Block,
    Convolution,
    Lookup,
    Matmul,
    Model,
    Part,
    Scan,
)
from flopsight.core.workload import ALL_LINEAR, Workload
from flopsight.counting import conventions, framework_rules
from flopsight.counting.phases import for_phase, mask_label


class _Item(NamedTuple):
    component: str
    group: str
    stage: str
    measure: str


class _State(NamedTuple):
    """What trains in a block, and whether its inputs need gradients."""

    weights: bool
    adapters: bool
    tied: bool
    stream: bool
    memory: bool


def count(model: Model, workload: Workload, origin: str = "config") -> Ledger:
    _check(model, workload)
    whole = _with_mtp(model) if workload.mtp else model
    train = workload.phase == "train"
    tuned = train and not workload.lora_rank
    embedding = tuned and not workload.frozen_layers

    flows: dict[tuple[Block, _State], tuple[Counter[_Item], int, bool]] = {}
    repeats: Counter[tuple[Block, _State]] = Counter()
    stream = memory = False
    depth = 0
    for block in whole.blocks:
        if block.starts_decoder:
            stream, memory = False, stream
        depth += block.layer
        thawed = embedding if block.starts_decoder or not depth else depth > workload.frozen_layers
        thawed = thawed or (not block.layer and block is whole.blocks[-1])
        key = (
            block,
            _State(tuned and thawed, train and not tuned and thawed, embedding, stream, memory),
        )
        if key not in flows:
            flows[key] = _count_block(*key, workload)
        repeats[key] += 1
        stream = flows[key][2]

    items: Counter[_Item] = Counter()
    trainable = adapters = 0
    for key, n in repeats.items():
        block, state = key
        if block.layer and state.adapters:
            adapters += n * sum(_adapter_size(part, workload) for part in block.parts)
        items.update({item: flops * n for item, flops in flows[key][0].items()})
        trainable += flows[key][1] * n
    head = "head.lm_head" if model.generates else None
    terms = tuple(for_phase(_terms(items), workload, model.has_decoder, head))
    active = whole.active_params + adapters
    return Ledger(
        name=model.name,
        origin=origin,
        phase=workload.phase,
        params=whole.params + adapters,
        active_params=active,
        trainable_params=trainable if train else None,
        recompute=workload.recompute,
        terms=terms,
        formulas={
            **conventions.from_terms(active, terms, workload.phase),
            **(framework_rules.formulas(model, workload.mtp) if train else {}),
        },
        gaps=model.gaps,
        findings=(*model.findings, *_findings(model, workload)),
    )


def _count_block(
    block: Block, state: _State, workload: Workload
) -> tuple[Counter[_Item], int, bool]:
    """The block's FLOPs, its trainable parameters, and whether its output needs a gradient."""
    items: Counter[_Item] = Counter()
    needs = {INPUT: state.stream, MEMORY: state.memory}
    previous, trainable = state.stream, 0
    for part in block.parts:
        sources = [previous] if part.reads is None else [needs[name] for name in part.reads]
        tied = isinstance(part, Matmul | Lookup) and part.tied
        trains = state.tied if tied else state.weights and part.params > 0
        adapter = _adapter_size(part, workload) if block.layer and state.adapters else 0
        for component, stage, flops in _costs(part, sources, trains, adapter):
            measure = part.measure if isinstance(part, Matmul | AttentionCore) else TOKENS
            items[_Item(component, part.group, stage, measure)] += flops
        trainable += part.params * (state.weights and (trains or tied)) + adapter
        previous = needs[part.name] = any(sources) or trains or adapter > 0

    learns = any(needs[part.name] for part in block.parts)
    if workload.recompute != "none" and block.layer and learns:
        for item, flops in list(items.items()):
            repeated = workload.recompute == "full" or item.group == "attention_core"
            if item.stage == FORWARD and repeated:
                items[item._replace(stage=RECOMPUTE)] = flops
    return items, trainable, learns or state.stream


def _costs(
    part: Part, sources: list[bool], trains: bool, adapter: int
) -> Iterator[tuple[str, str, int]]:
    fed = any(sources)
    if isinstance(part, Matmul):
        flops = 2 * part.multiply_adds
        yield part.name, FORWARD, flops
        yield part.name, INPUT_GRAD, flops * fed
        yield part.name, WEIGHT_GRAD, flops * trains
        if adapter:
            # x·A·B. The gradient must pass back through B for A to learn.
            rank = adapter // (part.inputs + part.outputs)
            a, b, name = 2 * rank * part.inputs, 2 * rank * part.outputs, f"{part.name}.lora"
            yield name, FORWARD, a + b
            yield name, INPUT_GRAD, a * fed + b
            yield name, WEIGHT_GRAD, a + b
    elif isinstance(part, AttentionCore):
        query, key, value = sources
        scores, mix = 2 * part.heads * part.qk_dim, 2 * part.heads * part.v_dim
        yield part.name, FORWARD, scores + mix
        yield part.name, INPUT_GRAD, scores * (query + key) + mix * (value + (query or key))
    elif isinstance(part, Scan):
        flops = 2 * part.products * part.state
        yield part.name, FORWARD, flops
        yield part.name, INPUT_GRAD, 2 * flops * fed


def _adaptable(part: Part) -> bool:
    plain = isinstance(part, Matmul) and not isinstance(part, Convolution)
    return plain and part.group in ("attention", "mlp", "mixer")


def _targets(part: Part, target: str) -> bool:
    return _adaptable(part) and (target == ALL_LINEAR or f".{part.name}".endswith(f".{target}"))


def _adapter_size(part: Part, workload: Workload) -> int:
    if not (workload.lora_rank and any(_targets(part, t) for t in workload.lora_targets)):
        return 0
    assert isinstance(part, Matmul)
    return workload.lora_rank * (part.inputs + part.outputs)


def _terms(items: Counter[_Item]) -> Iterator[Term]:
    for (component, group, stage, measure), flops in items.items():
        if flops:
            unmasked = without_mask(measure)
            yield Term(
                component=component + mask_label(measure),
                group=group,
                stage=stage,
                rate=Rate(measure, flops),
                unmasked=None if unmasked == measure else Rate(unmasked, flops),
            )


def _with_mtp(model: Model) -> Model:
    def rename(name: str) -> str:
        return name if name in (INPUT, MEMORY) else f"mtp.{name}"

    def renamed(part: Part) -> Part:
        reads = None if part.reads is None else tuple(map(rename, part.reads))
        return replace(part, name=rename(part.name), reads=reads)

    extra = tuple(replace(b, parts=tuple(map(renamed, b.parts))) for b in model.mtp)
    return replace(model, blocks=model.blocks + extra * model.mtp_depth)


def _check(model: Model, workload: Workload) -> None:
    cached = any(span.past for span in workload.spans)
    if not model.generates and (workload.phase == "decode" or cached):
        raise InputError(
            f"{model.name} does not generate, so it has no decode phase and no cache. Use "
            "--phase prefill, without --context, for its forward pass."
        )
    if workload.mtp and not model.mtp_depth:
        raise InputError(
            f"{model.name} declares no multi-token prediction (num_nextn_predict_layers). "
            "Leave out --mtp."
        )
    if workload.frozen_layers > model.layers:
        raise InputError(
            f"--frozen-layers is {workload.frozen_layers}, but {model.name} has {model.layers}."
        )
    parts = [part for part, _ in model.parts()]
    for target in workload.lora_targets if workload.lora_rank else ():
        if not any(_targets(part, target) for part in parts):
            names = dict.fromkeys(p.name.rpartition(".")[2] for p in parts if _adaptable(p))
            raise InputError(
                f"{model.name} has no linear layer {target!r} to adapt. Choose --lora-targets "
                f"from {', '.join(names)}, or {ALL_LINEAR}."
            )


def _findings(model: Model, workload: Workload) -> Iterator[Finding]:
    if model.mtp_depth and not workload.mtp and workload.phase == "train":
        yield Code.MTP_NOT_COUNTED.info(
            message="The config declares multi-token prediction, which many training jobs leave "
            "out. It is not in this count.",
            action="Add --mtp if your job trains it.",
        )
    if any(isinstance(part, Scan) for part, _ in model.parts()):
        yield conventions.SCAN_NOTE
