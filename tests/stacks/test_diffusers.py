"""Latent diffusion with a frozen VAE and text encoder under `flopsight run`, against torch."""

import pytest
from stacks import conformance
from stacks.conformance import assert_total, each_job
from stacks.formulas import attention_flops, causal_pairs, masked_flops

pytest.importorskip("diffusers")

SCRIPT = "train_diffusers.py"
COUNTED_BY_TORCH = ["one_size", "many_sizes", "many_sizes_long"]
JOBS = ["one_size-plain", "many_sizes-plain", "many_sizes_long-plain", "one_size-aot_eager"]
IMAGES = 2
TEXT_LAYERS, TEXT_HIDDEN, TEXT_FFN = 2, 24, 96


def expected_components(job):
    """The VAE has what torch counted without gradients, less the text encoder's part."""
    text_flops = hidden_by_mask = 0
    for words in job.metered["caption_lengths"]:
        matmuls = 2 * words * (4 * TEXT_HIDDEN**2 + 2 * TEXT_HIDDEN * TEXT_FFN)
        attention = attention_flops(causal_pairs(words), TEXT_HIDDEN)
        text_flops += IMAGES * TEXT_LAYERS * (matmuls + attention)
        hidden_by_mask += masked_flops(IMAGES, words, TEXT_LAYERS, TEXT_HIDDEN)
    return {
        ("UNet2DConditionModel", "trained"): job.torch_flops["trained"],
        ("CLIPTextModel", "frozen"): text_flops,
        ("AutoencoderKL", "frozen"): job.torch_flops["frozen"] - text_flops - hidden_by_mask,
    }


@each_job(*JOBS)
def test_unmasked_total_is_torchs_count(job):
    assert_total(job.report("unmasked"), sum(job.torch_flops.values()))


@each_job(*JOBS)
def test_component_flops(job):
    conformance.assert_component_flops(job.report(), expected_components(job))


@each_job(*JOBS)
def test_component_names(job):
    conformance.assert_component_names(job.report(), expected_components(job))


@each_job(*JOBS)
def test_job_is_undisturbed(job):
    conformance.assert_undisturbed(job)


@each_job(*JOBS)
def test_report_is_sound(job):
    conformance.assert_sound(job)
