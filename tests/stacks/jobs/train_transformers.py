"""Hand-written loops over tiny models of transformers. Every batch draws its own sizes."""

from functools import partial
from itertools import count
from random import randint

import cases
import peft
import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers import (
    CLIPModel,
    LlamaForCausalLM,
    MistralForCausalLM,
    MixtralForCausalLM,
    OPTForCausalLM,
    Qwen3VLForConditionalGeneration,
    T5ForConditionalGeneration,
    VideoMAEForVideoClassification,
    Wav2Vec2ForSequenceClassification,
    WhisperForConditionalGeneration,
)

VOCABULARY = 200
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = TOWER | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16}


def token_ids(rows, length):
    return torch.randint(10, VOCABULARY, (rows, length))


def padded(rows, shortest, longest):
    lengths = torch.tensor([randint(shortest, longest) for _ in range(rows)])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    return token_ids(*mask.shape) * mask, mask


def padded_text():
    ids, mask = padded(randint(2, 5), 6, 90)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def vision_language():
    image_token, image_start, patch = 5, 6, 4
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen3VLConfig(
        text_config=DECODER | {"rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_heads": 2,
            "patch_size": patch,
            "out_hidden_size": DECODER["hidden_size"],
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=image_token,
        vision_start_token_id=image_start,
    )

    def batch():
        grids = torch.tensor([[1, 2 * randint(1, 6), 2 * randint(1, 6)] for _ in range(2)])
        patches = grids.prod(dim=1)
        ids = token_ids(2, randint(40, 100))
        ids[:, 0] = image_start
        for row, row_patches in zip(ids, patches, strict=True):
            row[1 : 1 + row_patches // 4] = image_token
        return {
            "input_ids": ids,
            "labels": ids,
            "mm_token_type_ids": (ids == image_token).int(),
            "pixel_values": torch.randn(int(patches.sum()), 3 * 2 * patch * patch),
            "image_grid_thw": grids,
        }

    return Qwen3VLForConditionalGeneration(config), batch


def late_images():
    """The first four batches are text alone, and so is every third one after them."""
    model, batch_with_images = vision_language()
    steps = count()

    def batch():
        step = next(steps)
        if step >= 4 and step % 3 != 0:
            return batch_with_images()
        ids = token_ids(2, randint(40, 100))
        return {"input_ids": ids, "labels": ids}

    return model, batch


def wav2vec2():
    config = transformers.Wav2Vec2Config(
        **TOWER,
        conv_dim=[16, 16],
        conv_kernel=[10, 3],
        conv_stride=[5, 2],
        num_conv_pos_embeddings=9,
        num_conv_pos_embedding_groups=1,  # Torch overcounts a grouped convolution's gradients.
        classifier_proj_size=16,
        layerdrop=0.0,
        mask_time_prob=0.0,
    )

    def batch():
        clips = randint(2, 4)
        sound = torch.randn(clips, randint(300, 1000))
        return {"input_values": sound, "labels": torch.randint(2, (clips,))}

    return Wav2Vec2ForSequenceClassification(config), batch


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=VOCABULARY,
        d_model=32,
        num_mel_bins=20,
        max_source_positions=60,
    )

    def batch():
        rows = randint(2, 4)
        sound = torch.randn(rows, 20, 120)
        return {"input_features": sound, "labels": token_ids(rows, randint(5, 50))}

    return WhisperForConditionalGeneration(config), batch


def clip():
    config = transformers.CLIPConfig(
        text_config=TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=TOWER | {"image_size": 40, "patch_size": 8},
        projection_dim=24,
    )

    def batch():
        pairs = randint(2, 9)
        return {
            "input_ids": token_ids(pairs, randint(5, 70)),
            "pixel_values": torch.randn(pairs, 3, 40, 40),
            "return_loss": True,
        }

    return CLIPModel(config), batch


def video():
    config = transformers.VideoMAEConfig(**TOWER, image_size=32, patch_size=8, num_frames=6)

    def batch():
        clips = randint(2, 6)
        frames = torch.randn(clips, 6, 3, 32, 32)
        return {"pixel_values": frames, "labels": torch.randint(2, (clips,))}

    return VideoMAEForVideoClassification(config), batch


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=16,
        d_ff=96,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )

    def batch():
        rows = randint(2, 5)
        source, source_mask = padded(rows, 10, 90)
        target, target_mask = padded(rows, 3, 40)
        labels = target.masked_fill(target_mask == 0, -100)
        return {"input_ids": source, "attention_mask": source_mask, "labels": labels}

    return T5ForConditionalGeneration(config), batch


def experts():
    config = transformers.MixtralConfig(**DECODER, num_local_experts=4, num_experts_per_tok=2)
    return MixtralForCausalLM(config), padded_text


def window():
    return MistralForCausalLM(transformers.MistralConfig(**DECODER, sliding_window=12)), padded_text


def layerdrop():
    config = transformers.OPTConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        ffn_dim=96,
        num_hidden_layers=6,
        num_attention_heads=2,
        layerdrop=0.3,
    )

    def batch():
        ids = token_ids(2, randint(20, 60))
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    return OPTForCausalLM(config), batch


def lora():
    base = LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    adapters = peft.LoraConfig(r=4, target_modules=["o_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(base, adapters), padded_text


def prompt_tuning():
    base = LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    prompt = peft.PromptTuningConfig(num_virtual_tokens=10, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, prompt), padded_text


def prompted_t5():
    model, batch = t5()
    prompt = peft.PromptTuningConfig(
        num_virtual_tokens=10, task_type="SEQ_2_SEQ_LM", num_transformer_submodules=1
    )
    # Every weight trains, so that the count is plain T5's on longer sources.
    return peft.get_peft_model(model, prompt).requires_grad_(), batch


def one_full_batch():
    """Batches of one shape. Only one has no padding, so its attention runs with no mask."""
    steps = count()

    def batch():
        ids, mask = token_ids(4, 40), torch.ones(4, 40, dtype=torch.long)
        if next(steps) != 70:
            mask[0, randint(20, 39) :] = 0
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, -100),
        }

    return LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), batch


def sizes_of(batch, model):
    """What the tests count from. Call it after the backward pass: a dropped layer has no grad."""
    sizes = {"shapes": {key: value.shape for key, value in batch.items() if torch.is_tensor(value)}}
    if "attention_mask" in batch:
        sizes["lengths"] = batch["attention_mask"].sum(1).tolist()
        sizes["labelled"] = (batch["labels"] != -100).sum(1).tolist()
    if isinstance(model, OPTForCausalLM):
        layers = model.model.decoder.layers
        sizes["layers_run"] = sum(layer.fc1.weight.grad is not None for layer in layers)
    return sizes


def train(build, steps, backend):
    model, next_batch = build()
    model.to(cases.DEVICE)
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    forward = cases.compiled(model.train(), backend)
    losses, batches = [], []
    for _ in range(steps):
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(cases.DEVICE), next_batch())
        with cases.autocast():
            loss = forward(**batch).loss
        loss.backward()
        batches.append(sizes_of(batch, model))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "batches": batches}


if __name__ == "__main__":
    builders = [vision_language, late_images, whisper, wav2vec2, clip, video]
    builders += [t5, experts, window, layerdrop, lora, prompt_tuning, prompted_t5, one_full_batch]
    short = {build.__name__: partial(train, build, 8) for build in builders}
    long = {f"{build.__name__}_long": partial(train, build, 100) for build in builders}
    cases.main(short | long)
