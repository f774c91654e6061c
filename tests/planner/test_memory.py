"""The planner's memory, against derivations by hand, published runs and a real step."""

import csv
import runpy
from pathlib import Path

import pytest
from pytest import approx
from support.planned_jobs import job_of, ledger_of

import flopsight
from flopsight.core.layout import ParallelLayout
from flopsight.counting.load_config import built_in_configs
from flopsight.planner.memory import MemoryCounter
from flopsight.planner.weights import layer_weights

LLAMA_8B = 8_030_261_248
# A layer's kept bytes for a token: two norms' inputs and outputs, Q, K, V and attention's output,
# and the gate, the up projection and their product.
LLAMA_TOKEN = 2 * (4 * 4096 + (4096 + 2 * 1024) + 4096 + 3 * 14336)


def peak(layout, name="llama-3.1-8b", **job):
    return MemoryCounter(job_of(name, layout.devices, **job)).peak(layout)


def state(memory):
    return memory.weights + memory.gradients + memory.optimizer


@pytest.mark.parametrize(
    ("framework", "zero", "size"),
    [
        ("megatron-lm", 0, 18),
        ("megatron-lm", 1, 6 + 12 / 8),
        # Rajbhandari et al., arXiv:1910.02054, figure 1.
        ("deepspeed", 0, 16),
        ("deepspeed", 1, 4 + 12 / 8),
        ("deepspeed", 2, 2 + 14 / 8),
        ("deepspeed", 3, 16 / 8),
        ("torchtitan", 3, 16 / 8),
    ],
)
def test_the_state_of_a_parameter(framework, zero, size):
    memory = peak(ParallelLayout(dp=8, zero=zero), framework=framework)
    assert state(memory) == approx(size * LLAMA_8B, rel=1e-5)


def test_experts_are_sharded_over_the_ranks_that_hold_them():
    experts = 32 * 8 * 3 * 4096 * 14336
    dense = 46_702_792_704 - experts
    memory = peak(ParallelLayout(dp=16, ep=8, zero=1), "mixtral-8x7b")
    assert state(memory) == approx(dense * (6 + 12 / 16) + experts / 8 * (6 + 12 / 2), rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "layers_of_tokens"),
    [
        (ParallelLayout(micro_batch=2), 32 * 2),
        (ParallelLayout(tp=4, sequence_parallel=True), 32 / 4),
        # The first of four stages holds four micro-batches of its eight layers.
        (ParallelLayout(pp=4), 32),
        (ParallelLayout(pp=4, vpp=2), 32 * (1 + 3 / 8)),
        (ParallelLayout(pp=4, is_gpipe=True), 8 * 64),
    ],
)
def test_the_activations_of_a_llama(layout, layers_of_tokens):
    assert peak(layout).activations == approx(layers_of_tokens * 4096 * LLAMA_TOKEN)


@pytest.mark.parametrize(
    ("recompute", "sequence_parallel", "size"),
    [
        ("none", False, 10 + 24 / 8 + 5 * 96 * 2048 / (12288 * 8)),
        ("none", True, (34 + 5 * 96 * 2048 / 12288) / 8),
        ("selective", False, 10 + 24 / 8),
        ("selective", True, 34 / 8),
        ("full", False, 2),
    ],
)
def test_gpt_3_keeps_what_korthikanti_et_al_derive(recompute, sequence_parallel, size, cli):
    """Table 2 of arXiv:2205.05198, in bytes for each element of the residual stream."""
    plan = cli(
        "plan --layers 96 --hidden 12288 --heads 96 --ffn 49152 --vocab 51200 --mlp plain --tied",
        "--device a100 -n 8 --seq-len 2048 --global-batch 8 --framework megatron-lm-2022 --tp 8",
        f"--micro-batch 1 --recompute {recompute}",
        "--sequence-parallel" if sequence_parallel else "--no-sequence-parallel",
    )
    assert plan["layouts"][0]["memory"]["activations_bytes"] == approx(size * 96 * 2048 * 12288)


@pytest.mark.parametrize(
    "name", [n for n in built_in_configs() if "t5" not in n and "bert" not in n]
)
def test_a_shape_holds_all_of_a_models_parameters(name):
    job, layout = job_of(name), ParallelLayout()
    shape = job.shape
    layers = sum(layer_weights(job, shape.kinds[kind], layout).total for kind in shape.order)
    head = 0 if shape.is_tied else shape.hidden * shape.logits
    # The last norm, and a vision model's patch projection and classifier, are left out.
    tolerance = 0.02 if name.startswith("vit") else 2e-5
    assert layers + shape.embedding_params + head == approx(ledger_of(name).params, rel=tolerance)


def test_lora_keeps_a_state_for_its_adapters_alone():
    plan = flopsight.plan(model="llama-3.1-8b", device="h100", lora_rank=16, seq_len=512)
    adapters = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * (4096 + 14336))
    memory = plan.layouts[0].memory
    assert memory.weights_bytes == approx(2 * LLAMA_8B + 4 * adapters, rel=1e-5)
    assert (memory.gradients_bytes, memory.optimizer_bytes) == (4 * adapters, 8 * adapters)


def test_simumaxs_measured_peaks(reference, cli):
    with (reference / "layouts.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["study"] == "simumax"]
    options = "layers hidden heads kv_heads ffn vocab seq_len global_batch tp pp cp micro_batch"
    for row in [row for row in rows if not row["experts"]][::3]:
        given = [f"--{key.replace('_', '-')} {row[key]}" for key in options.split()]
        plan = cli("plan --device b200 -n 8 --zero 1 --vpp 1 --recompute none", *given)
        measured = float(row["peak_memory_gb"]) * 2**30
        assert plan["layouts"][0]["memory_bytes"] == approx(measured, rel=0.02), row["id"]


@pytest.mark.parametrize("changes", [{}, {"accumulation": 1}, {"model_type": "qwen3"}])
def test_a_real_step_allocates_what_is_predicted(changes):
    tracked = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/plan_memory.py"))
    case = tracked["Case"](seq_len=256, micro_batch=1, dtype="fp32", **changes)
    assert tracked["predicted_bytes"](case) == approx(tracked["tracked_bytes"](case), rel=0.02)
