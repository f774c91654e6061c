"""verl's own Ulysses on two Gloo ranks: its slicing of a packed row, and its patch of attention.

    train_verl.py LOSSES

transformers calls a stand-in for flash-attn's kernel. The mesh is as verl's FSDP engine makes it.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from support import cuda_kernels
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.models.transformers import monkey_patch
from verl.utils import ulysses

STEPS, VOCAB = 8, 100


def documents(step):
    """The second one lies across the cut."""
    return 4 + 2 * step, 30, 6


def flash_attention(query, key, value, mask, length, *, position_ids, **_):
    starts = (position_ids[0] == 0).nonzero().flatten()
    offsets = torch.cat([starts, torch.tensor([length])]).int()
    return cuda_kernels.flash_attention_2(query[0], key[0], value[0], offsets, True, (-1, -1))[None]


def make_model(mesh):
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    model.config._attn_implementation_internal = "flash_attention_2"
    monkey_patch._flash_attention_forward = flash_attention
    monkey_patch.is_trl_available = lambda: False  # It would patch a class that TRL has dropped.
    monkey_patch.apply_monkey_patch(model, ulysses_sp_size=2)
    return fully_shard(model, mesh=mesh)


def call(model, step):
    positions = torch.cat([torch.arange(length) for length in documents(step)])[None]
    ids = torch.randint(VOCAB, positions.shape)
    ids, positions, _ = ulysses.ulysses_pad_and_slice_inputs(ids, positions, sp_size=2)
    return model(input_ids=ids, attention_mask=None, position_ids=positions, use_cache=False).logits


def main(losses_file):
    dist.init_process_group("gloo")
    cuda_kernels.register_operators()
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=["fsdp"])
    ulysses_mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=["dp", "sp"])
    ulysses.set_ulysses_sequence_parallel_group(ulysses_mesh["sp"].get_group())
    policy, reference = make_model(mesh), make_model(mesh).eval()
    optimizer = torch.optim.SGD(policy.parameters(), 0.01)
    losses = []
    for step in range(STEPS):
        with torch.no_grad():
            target = call(reference, step)
        loss = (call(policy, step) - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        Path(losses_file).write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
