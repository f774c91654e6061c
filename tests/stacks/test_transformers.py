"""Hand-written loops over the models of transformers and PEFT, under `flopsight run`."""

from dataclasses import replace

import pytest
from stacks import conformance
from stacks.conformance import assert_total, each_job
from stacks.formulas import Decoder, attention_flops, causal_pairs, masked_flops, tiny_llama

pytest.importorskip("peft")

SCRIPT = "train_transformers.py"
HIDDEN, FFN, VOCABULARY = 32, 96, 200
LLAMA = tiny_llama(HIDDEN)
MODEL_NAMES = {
    "vision_language": "Qwen3VLForConditionalGeneration",
    "late_images": "Qwen3VLForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
    "wav2vec2": "Wav2Vec2ForSequenceClassification",
    "clip": "CLIPModel",
    "video": "VideoMAEForVideoClassification",
    "t5": "T5ForConditionalGeneration",
    "experts": "MixtralForCausalLM",
    "window": "MistralForCausalLM",
    "layerdrop": "OPTForCausalLM",
    "lora": "LlamaForCausalLM",
    "prompted_t5": "T5ForConditionalGeneration",
    "prompt_tuning": "LlamaForCausalLM",
    "one_full_batch": "LlamaForCausalLM",
}
# The models whose batches have no padding, with their causal layers and the input that those read.
UNPADDED = {
    "vision_language": (2, "input_ids"),
    "late_images": (2, "input_ids"),
    "whisper": (1, "labels"),
    "clip": (2, "input_ids"),
    "wav2vec2": (0, None),
    "video": (0, None),
}
COUNTED_BY_TORCH = [*UNPADDED, *(f"{model}_long" for model in UNPADDED)]

JOBS = [
    *(f"{model}-plain" for model in MODEL_NAMES if model != "one_full_batch"),
    *(f"{model}_long-plain" for model in MODEL_NAMES if model != "video"),
    "window-aot_eager",
]


def model_of(name):
    return name.partition("-")[0].removesuffix("_long")


def llama_flops(batch):
    return 3 * LLAMA.forward_flops(batch["lengths"])


def window_flops(batch):
    return 3 * replace(LLAMA, window=12).forward_flops(batch["lengths"])


def experts_flops(batch):
    """A router over four experts, of which a token visits two."""
    mixtral = replace(LLAMA, mlp_weights=4 * HIDDEN + 2 * LLAMA.mlp_weights)
    return 3 * mixtral.forward_flops(batch["lengths"])


def layerdrop_flops(batch):
    rows, length = batch["shapes"]["input_ids"]
    opt = Decoder(
        layers=batch["layers_run"],
        hidden=HIDDEN,
        key_width=HIDDEN,
        mlp_weights=2 * HIDDEN * FFN,
        vocabulary=VOCABULARY,
    )
    return 3 * opt.forward_flops([length] * rows)


def t5_flops(batch):
    """One layer on each side. Cross-attention makes its keys and values from the source."""
    square, mlp = HIDDEN * HIDDEN, 2 * HIDDEN * FFN
    forward = 0
    for source, target in zip(batch["lengths"], batch["labelled"], strict=True):
        forward += 2 * source * (4 * square + mlp + 2 * square)
        forward += 2 * target * (4 * square + mlp + 2 * square + HIDDEN * VOCABULARY)
        forward += attention_flops(source**2 + causal_pairs(target) + source * target, HIDDEN)
    return 3 * forward


def lora_flops(batch):
    """Rank 4 on each `o_proj`. A frozen matmul has one gradient, and none before any adapter."""
    tokens, pairs = sum(batch["lengths"]), sum(map(causal_pairs, batch["lengths"]))
    projections = 2 * tokens * 2 * HIDDEN * (HIDDEN + LLAMA.key_width)
    mlp, attention = 2 * tokens * LLAMA.mlp_weights, attention_flops(pairs, HIDDEN)
    adapter_half = 2 * tokens * HIDDEN * 4
    first_layer = projections + attention + (2 + 3) * adapter_half + 2 * mlp
    second_layer = 2 * projections + 3 * attention + (3 + 3) * adapter_half + 2 * mlp
    return first_layer + second_layer + 2 * LLAMA.head_flops(tokens)


def prompt_tuning_flops(batch):
    """Ten more positions in each row. A frozen matmul has one gradient, and attention two."""
    lengths = [length + 10 for length in batch["lengths"]]
    attention = LLAMA.layers * attention_flops(sum(map(causal_pairs, lengths)), HIDDEN)
    return 2 * LLAMA.forward_flops(lengths) + attention


def prompted_t5_flops(batch):
    return t5_flops(batch | {"lengths": [length + 10 for length in batch["lengths"]]})


HAND_COUNTS = {
    "window": window_flops,
    "experts": experts_flops,
    "layerdrop": layerdrop_flops,
    "t5": t5_flops,
    "lora": lora_flops,
    "prompted_t5": prompted_t5_flops,
    "prompt_tuning": prompt_tuning_flops,
    "one_full_batch": llama_flops,
}


def exact_flops(job):
    """By hand, or else torch's count less the pairs that a causal mask hides."""
    model, batches = model_of(job.name), job.metered["batches"]
    if model in HAND_COUNTS:
        return sum(map(HAND_COUNTS[model], batches))
    layers, causal_input = UNPADDED[model]
    flops = job.torch_flops["trained"]
    if causal_input:
        for batch in batches:
            flops -= 3 * masked_flops(*batch["shapes"][causal_input], layers, HIDDEN)
    return flops


def has_formula(job):
    """The shapes show how many patches a batch has, and not how its images divide them."""
    return job.case not in ("vision_language_long", "late_images_long")


def tolerance(job):
    """Without a formula, the steps that were not observed are estimated, with a range."""
    stated = 0 if has_formula(job) else conformance.stated_margin(job.report())
    return max(conformance.TOLERANCE, stated)


def expected_components(job):
    return {(MODEL_NAMES[model_of(job.name)], "trained"): exact_flops(job)}


@each_job(*JOBS)
def test_total(job):
    assert_total(job.report(), exact_flops(job), tolerance(job))


@each_job(*(name for name in JOBS if model_of(name) in UNPADDED))
def test_unmasked_total_is_torchs_count(job):
    assert_total(job.report("unmasked"), job.torch_flops["trained"], tolerance(job))


@each_job(*JOBS)
def test_component_flops(job):
    expected = expected_components(job)
    conformance.assert_component_flops(job.report(), expected, tolerance=tolerance(job))


@each_job(*JOBS)
def test_component_names(job):
    conformance.assert_component_names(job.report(), expected_components(job))


@each_job(*JOBS)
def test_job_is_undisturbed(job):
    conformance.assert_undisturbed(job)


@each_job(*JOBS)
def test_report_is_sound(job):
    # Strided convolutions round a clip's frames down, so a batch's estimate is up to 1.2% off.
    is_formula_exact = job.case != "wav2vec2_long"
    conformance.assert_sound(job, has_formula=has_formula(job), is_formula_exact=is_formula_exact)


@each_job("window_long-plain", "one_full_batch_long-plain")
def test_plain_text_needs_no_estimate(job):
    assert conformance.stated_margin(job.report()) == 0
