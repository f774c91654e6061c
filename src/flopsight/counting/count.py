"""Counting the FLOPs of a described model under a workload, into a ledger.

Every matmul costs 2 FLOPs a multiply-add going forward, and the same again for each operand that
needs a gradient. An operand needs one if it is trainable, or if something trainable feeds it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.ledger import FORWARD, INPUT_GRAD, RECOMPUTE, WEIGHT_GRAD, Ledger, Rate, Term
from flopsight.core.literals import Origin, Stage
from flopsight.core.measures import TOKENS, without_mask
from flopsight.core.model import (
    ENCODER_OUTPUT,
    INPUT,
    AttentionCore,
    Block,
    BlockPart,
    Convolution,
    EmbeddingTable,
    Model,
    Scan,
    WeightMatmul,
)
from flopsight.core.workload import ALL_LINEAR, Workload
from flopsight.counting import conventions, framework_rules
from flopsight.counting.phases import for_phase, mask_label
from flopsight.counting.transformer_shape import transformer_shape


class _TermKey(NamedTuple):
    component: str
    group: str
    stage: Stage
    measure: str


class _GradientNeeds(NamedTuple):
    """Which of a block's weights and inputs need gradients."""

    weights: bool
    adapters: bool
    tied_weights: bool
    block_input: bool
    encoder_output: bool


class _BlockCost(NamedTuple):
    flops: Counter[_TermKey]
    trainable_params: int
    adapter_params: int
    output_needs_grad: bool


def count_model(model: Model, workload: Workload, origin: Origin = "config") -> Ledger:
    _check_workload(model, workload)
    whole_model = _with_mtp(model) if workload.mtp else model
    flops: Counter[_TermKey] = Counter()
    trainable_params = adapter_params = 0
    for cost, repeats in _block_costs(whole_model, workload):
        flops.update({key: block_flops * repeats for key, block_flops in cost.flops.items()})
        trainable_params += cost.trainable_params * repeats
        adapter_params += cost.adapter_params * repeats

    head = "head.lm_head" if model.generates else None
    terms = tuple(for_phase(_terms(flops), workload, model.has_decoder, head))
    active_params = whole_model.active_params + adapter_params
    formulas = conventions.from_terms(active_params, terms, workload.phase)
    is_training = workload.phase == "train"
    shape = None
    if is_training:
        formulas |= framework_rules.formulas(model, workload.mtp)
        shape = transformer_shape(
            whole_model,
            workload,
            lambda part: workload.lora_rank > 0 and _has_adapter(part, workload),
        )
    return Ledger(
        name=model.name,
        origin=origin,
        phase=workload.phase,
        params=whole_model.params + adapter_params,
        active_params=active_params,
        trainable_params=trainable_params if is_training else None,
        recompute=workload.recompute,
        terms=terms,
        formulas=formulas,
        gaps=model.gaps,
        shape=shape,
        findings=(*model.findings, *_findings(model, workload)),
    )


def _block_costs(model: Model, workload: Workload) -> list[tuple[_BlockCost, int]]:
    """Each distinct cost of a block, with how often it occurs.

    Equal layers differ in cost if only some are frozen, or only some follow a trainable one.
    """
    trains_adapters = workload.phase == "train" and workload.lora_rank > 0
    trains_weights = workload.phase == "train" and not trains_adapters
    trains_embeddings = trains_weights and not workload.frozen_layers
    cost_of = cache(lambda block, needs: _block_cost(block, needs, workload))
    repeats: Counter[tuple[Block, _GradientNeeds]] = Counter()
    input_needs_grad = encoder_needs_grad = False
    depth = 0
    for block in model.blocks:
        if block.starts_decoder:
            encoder_needs_grad = input_needs_grad
            input_needs_grad = False
        if block.layer:
            depth += 1
        if not block.layer and block is model.blocks[-1]:  # The head is never frozen.
            is_unfrozen = True
        elif block.starts_decoder or depth == 0:
            is_unfrozen = trains_embeddings
        else:
            is_unfrozen = depth > workload.frozen_layers
        needs = _GradientNeeds(
            weights=trains_weights and is_unfrozen,
            adapters=trains_adapters and is_unfrozen and block.layer,
            tied_weights=trains_embeddings,
            block_input=input_needs_grad,
            encoder_output=encoder_needs_grad,
        )
        repeats[block, needs] += 1
        input_needs_grad = cost_of(block, needs).output_needs_grad
    return [(cost_of(block, needs), n) for (block, needs), n in repeats.items()]


def _block_cost(block: Block, needs: _GradientNeeds, workload: Workload) -> _BlockCost:
    flops: Counter[_TermKey] = Counter()
    adapter_params = 0
    needs_grad = {INPUT: needs.block_input, ENCODER_OUTPUT: needs.encoder_output}
    previous = INPUT
    for part in block.parts:
        input_grads = [needs_grad[name] for name in part.reads or (previous,)]
        is_trained = needs.weights and part.params > 0
        if isinstance(part, WeightMatmul | EmbeddingTable) and part.tied:
            is_trained = needs.tied_weights
        costs = list(_part_flops(part, input_grads, is_trained))
        if needs.adapters and isinstance(part, WeightMatmul) and _has_adapter(part, workload):
            costs += _adapter_flops(part, workload.lora_rank, any(input_grads))
            adapter_params += workload.lora_rank * (part.inputs + part.outputs)
            is_trained = True
        measure = part.measure if isinstance(part, WeightMatmul | AttentionCore) else TOKENS
        for component, stage, stage_flops in costs:
            flops[_TermKey(component, part.group, stage, measure)] += stage_flops
        needs_grad[part.name] = any(input_grads) or is_trained
        previous = part.name

    has_backward = any(needs_grad[part.name] for part in block.parts)
    if workload.recompute in ("selective", "full") and block.layer and has_backward:
        for key in [key for key in flops if key.stage == FORWARD]:
            if workload.recompute == "full" or key.group == "attention_core":
                flops[key._replace(stage=RECOMPUTE)] = flops[key]
    weights = sum(part.params for part in block.parts) if needs.weights else 0
    output_needs_grad = has_backward or needs.block_input
    return _BlockCost(flops, weights + adapter_params, adapter_params, output_needs_grad)


def _part_flops(
    part: BlockPart, input_grads: list[bool], is_trained: bool
) -> Iterator[tuple[str, Stage, int]]:
    """The component, the pass and its FLOPs. A pass that does not run keeps its place, at 0."""
    if isinstance(part, WeightMatmul):
        flops = 2 * part.multiply_adds
        yield part.name, FORWARD, flops
        yield part.name, INPUT_GRAD, flops if any(input_grads) else 0
        yield part.name, WEIGHT_GRAD, flops if is_trained else 0
    elif isinstance(part, AttentionCore):
        query, key, value = input_grads
        qk_flops, pv_flops = 2 * part.heads * part.qk_dim, 2 * part.heads * part.v_dim
        # The operands of Q·K and then of P·V. The probabilities P need a gradient if Q or K does.
        gradients = (query, qk_flops), (key, qk_flops), (query or key, pv_flops), (value, pv_flops)
        yield part.name, FORWARD, qk_flops + pv_flops
        yield part.name, INPUT_GRAD, sum(flops for is_needed, flops in gradients if is_needed)
    elif isinstance(part, Scan):
        flops = 2 * part.state_passes * part.state
        yield part.name, FORWARD, flops
        yield part.name, INPUT_GRAD, 2 * flops if any(input_grads) else 0


def _adapter_flops(
    part: WeightMatmul, rank: int, input_grad: bool
) -> Iterator[tuple[str, Stage, int]]:
    """The passes of LoRA's x·A·B. The gradient must always pass back through B, for A to learn."""
    a, b = 2 * rank * part.inputs, 2 * rank * part.outputs
    name = f"{part.name}.lora"
    yield name, FORWARD, a + b
    yield name, INPUT_GRAD, a + b if input_grad else b
    yield name, WEIGHT_GRAD, a + b


def _is_adaptable(part: BlockPart) -> bool:
    is_linear = isinstance(part, WeightMatmul) and not isinstance(part, Convolution)
    return is_linear and part.group in ("attention", "mlp", "mixer")


def _is_target(part: BlockPart, target: str) -> bool:
    return _is_adaptable(part) and (target == ALL_LINEAR or f".{part.name}".endswith(f".{target}"))


def _has_adapter(part: WeightMatmul, workload: Workload) -> bool:
    return any(_is_target(part, target) for target in workload.lora_targets)


def _terms(flops_by_key: Counter[_TermKey]) -> Iterator[Term]:
    for (component, group, stage, measure), flops in flops_by_key.items():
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
    """The model with its blocks for multi-token prediction at the end, named `mtp.*`."""

    def mtp_name(name: str) -> str:
        return name if name in (INPUT, ENCODER_OUTPUT) else f"mtp.{name}"

    def mtp_part(part: BlockPart) -> BlockPart:
        return replace(part, name=mtp_name(part.name), reads=tuple(map(mtp_name, part.reads)))

    extra = tuple(replace(block, parts=tuple(map(mtp_part, block.parts))) for block in model.mtp)
    return replace(model, blocks=model.blocks + extra * model.mtp_depth)


def _check_workload(model: Model, workload: Workload) -> None:
    has_cache = any(span.past for span in workload.spans)
    if not model.generates and (workload.phase == "decode" or has_cache):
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
    if not workload.lora_rank:
        return
    adaptable = [part for part, _ in model.parts() if _is_adaptable(part)]
    for target in workload.lora_targets:
        if not any(_is_target(part, target) for part in adaptable):
            names = dict.fromkeys(part.name.rpartition(".")[2] for part in adaptable)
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
