"""`flops` on diffusers' configs, against torch's own count of a real tiny model."""

import json

import pytest
import torch
from support.operator_count import operator_count
from torch import ones
from torch.nn.attention import SDPBackend, sdpa_kernel

import flopsight

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
TEXT = ones(2, 7, 12)
UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        num_single_layers=1,
        in_channels=16,
        joint_attention_dim=12,
        pooled_projection_dim=6,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )
    inputs = {
        "hidden_states": ones(2, 4 * 6, 16),
        "encoder_hidden_states": TEXT,
        "pooled_projections": ones(2, 6),
        "img_ids": ones(24, 3),
        "txt_ids": ones(7, 3),
        "guidance": ones(2),
    }
    return model, inputs, {"image_size": "64x96", "seq_len": 7}


def wan():
    model = diffusers.WanTransformer3DModel(
        **{**HEADS, "attention_head_dim": 12},
        in_channels=4,
        out_channels=4,
        text_dim=12,
        ffn_dim=20,
    )
    inputs = {"hidden_states": ones(2, 4, 3, 4, 6), "encoder_hidden_states": TEXT}
    return model, inputs, {"image_size": "32x48", "frames": 9, "seq_len": 7}


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **{**HEADS, "num_layers": 2},
        sample_size=8,
        joint_attention_dim=12,
        caption_projection_dim=16,
        pooled_projection_dim=6,
    )
    inputs = {
        "hidden_states": ones(2, 16, 8, 8),
        "encoder_hidden_states": ones(2, 333, 12),
        "pooled_projections": ones(2, 6),
    }
    return model, inputs, {}


def dit():
    model = diffusers.DiTTransformer2DModel(**HEADS, sample_size=4)
    inputs = {"hidden_states": ones(2, 4, 8, 8), "class_labels": ones(2, dtype=torch.long)}
    return model, inputs, {"image_size": 128, "vae_factor": 16}


def sdxl():
    model = diffusers.UNet2DConditionModel(
        **UNET,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=30,
    )
    inputs = {
        "sample": ones(2, 4, 8, 4),
        "encoder_hidden_states": ones(2, 77, 12),
        "added_cond_kwargs": {"text_embeds": ones(2, 6), "time_ids": ones(2, 6)},
    }
    return model, inputs, {"image_size": (64, 32)}


def ddpm():
    model = diffusers.UNet2DModel(
        **UNET,
        sample_size=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model, {"sample": ones(2, 3, 8, 8)}, {}


def saved(model):
    return json.loads(model.to_json_string())


@pytest.mark.parametrize("family", [flux, wan, sd3, dit, sdxl, ddpm])
def test_a_denoiser_equals_an_operator_count(family):
    model, inputs, sizes = family()
    with sdpa_kernel(SDPBackend.MATH):
        expected = operator_count(model, **inputs, timestep=ones(2))
    for given in (saved(model), model):
        count = flopsight.flops(given, batch=2, **sizes)
        assert (count.model_flops, count.gaps, count.sequences) == (expected, (), 2)


def test_a_pipelines_folder_gives_its_denoiser_and_states_what_is_assumed(cli, tmp_path):
    model, _, _ = flux()
    model.save_config(tmp_path / "transformer")
    index = {"_class_name": "FluxPipeline", "transformer": ["diffusers", type(model).__name__]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    count = cli("flops", tmp_path)
    assert count["model_flops"] == cli("flops", tmp_path / "transformer")["model_flops"]
    (finding,) = count["findings"]
    assert "1024x1024 pixels, with a VAE factor of 8 and 512 tokens" in finding["message"]
    assert "flopsight flops" in cli.error("calc --model", tmp_path, "--step-time 1 --device h100")


def test_a_pipelines_hub_id_fetches_its_index_and_its_denoisers_config(tmp_path, monkeypatch):
    from huggingface_hub.utils import EntryNotFoundError

    model, _, _ = ddpm()
    model.save_config(tmp_path / "unet")
    (tmp_path / "model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')

    def download(hub_id, name):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert flopsight.flops("someone/pipeline").params == model.num_parameters()


def test_an_old_dit_config_is_read():
    config = saved(dit()[0])
    old = {**config, "_class_name": "Transformer2DModel"}
    assert flopsight.flops(old).model_flops == flopsight.flops(config).model_flops


@pytest.mark.parametrize("name", ["DiffusionPipeline", "AutoencoderKL", "os.system", ["a", "B"]])
def test_only_known_denoisers_are_built(name):
    with pytest.raises(flopsight.InputError, match="cannot be made from a size"):
        flopsight.flops({"_class_name": name})


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        (flux, {"image_size": 1000}, "multiple of 16"),
        (flux, {"frames": 5}, "Leave out frames="),
        (flux, {"images": 2}, "Leave out images="),
        (flux, {"phase": "decode"}, "counted by the sample"),
        (wan, {"frames": 80}, "such as 81"),
        (dit, {"seq_len": 9}, "takes no text"),
        (sdxl, {}, "Give image_size="),
    ],
)
def test_a_size_that_the_denoiser_cannot_use_is_refused(family, options, cause):
    with pytest.raises(flopsight.InputError, match=cause):
        flopsight.flops(saved(family()[0]), **options)
