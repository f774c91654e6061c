"""The planner's terms of time, against derivations by hand and published runs."""

import itertools
import random

import pytest
from pytest import approx
from support.planned_jobs import job_of

import flopsight
from flopsight.core.layout import JobSetup, ParallelLayout
from flopsight.planner.constants import Constants
from flopsight.planner.search import LayoutSearch
from flopsight.planner.stages import chunk_sizes
from flopsight.planner.step_time import StepTimer

# Links at their rated speed with no latency, and a host that takes no time.
IDEAL = Constants(link_share=1, network_share=1, link_hop_s=0, network_hop_s=0, host_call_s=0)
LAUNCH_S = 7e-6


def ideal(name, layout, **job):
    return job_of(name, layout.devices, **job)._replace(constants=IDEAL)


@pytest.mark.parametrize(
    ("size", "stride", "bytes_per_s"),
    [
        (8, 1, 450e9),
        # A ring of whole nodes has all their NICs, and one beside TP 8 has one in each.
        (16, 1, 400e9),
        (16, 8, 50e9),
        (16, 2, 200e9),
    ],
)
def test_a_ring_runs_at_its_slowest_link(size, stride, bytes_per_s):
    group = ideal("gpt2", ParallelLayout()).group(size, stride)
    assert group.gather_s(1e9) == approx(LAUNCH_S + 1e9 * (size - 1) / size / bytes_per_s)


def test_a_rack_is_one_domain_and_a_mesh_gives_a_pair_one_link():
    assert not job_of("gpt2", device="gb200").group(64, 1).crosses_nodes
    mesh = job_of("gpt2", device="mi300x")._replace(constants=IDEAL)
    assert (mesh.group(2, 1).link_bytes_per_s, mesh.group(8, 1).link_bytes_per_s) == (64e9, 448e9)


def test_tensor_parallelism_all_reduces_four_times_in_a_layer():
    layout = ParallelLayout(tp=4)
    parts = StepTimer(ideal("llama-3.1-8b", layout, batch=1, framework="torchtitan")).parts(layout)
    all_reduce_s = 2 * (LAUNCH_S + 2 * 4096 * 4096 * 3 / 4 / 450e9)
    # The embedding and the head have one each.
    assert parts["comm-all-reduce"] == approx((4 * 32 + 2) * all_reduce_s)


def test_gradients_that_nothing_hides_take_a_whole_all_reduce():
    layout = ParallelLayout(dp=8)
    job = ideal("llama-3.1-8b", layout, framework="megatron-lm-2022")
    all_reduce_s = 2 * 4 * 8_030_261_248 * 7 / 8 / 450e9
    assert StepTimer(job).parts(layout)["comm-all-reduce"] == approx(all_reduce_s, rel=0.01)


@pytest.mark.parametrize(("vpp", "micro_batches"), [(1, 4), (1, 32), (2, 8), (4, 16)])
def test_an_even_pipeline_has_the_textbook_bubble(vpp, micro_batches):
    layout = ParallelLayout(pp=4, vpp=vpp)
    job = ideal("llama-3.1-8b", layout, batch=micro_batches)
    job = job._replace(shape=job.shape._replace(logits=0, embedding_params=0))
    parts = StepTimer(job).parts(layout)
    del parts["memory-optimizer"]
    bubble = 3 / vpp
    assert parts["pipeline-bubble"] / sum(parts.values()) == approx(
        bubble / (micro_batches + bubble)
    )


def test_llama_3s_126_layers_leave_room_at_both_ends():
    assert chunk_sizes(126, 16) == [7, *[8] * 14, 7]


def test_a_small_micro_batch_is_bound_by_the_host_unless_it_is_graphed():
    def step_s(seq_len, **setup):
        return StepTimer(job_of("gpt2", 1, seq_len, 64, **setup)).step_s(ParallelLayout())

    assert step_s(256) == approx(step_s(64), rel=0.01)
    assert step_s(256, cuda_graphs=True) < step_s(256) / 3


@pytest.mark.parametrize(
    ("job", "layout", "step_s"),
    [
        # Llama 3's table 4: 430 TFLOP/s for each of 8,192 GPUs, of about 2.5 TFLOP a token.
        (
            {"model": "llama-3.1-405b", "num_devices": 8192, "seq_len": 8192, "device": "h100"},
            {"global_batch": 2048, "tp": 8, "pp": 16, "cp": 1},
            2048 * 8192 * 2.52e12 / 8192 / 430e12,
        ),
        # Korthikanti et al.'s table 5, for GPT-3 with full recompute.
        (
            {"layers": 96, "hidden": 12288, "heads": 96, "ffn": 49152, "vocab": 51200}
            | {"mlp": "plain", "num_devices": 64, "seq_len": 2048, "device": "a100"},
            {"global_batch": 64, "tp": 8, "pp": 8, "vpp": 3, "micro_batch": 1, "recompute": "full"}
            | {"framework": "megatron-lm-2022", "sequence_parallel": False},
            18.13,
        ),
    ],
)
def test_published_steps_are_inside_the_range(job, layout, step_s):
    fastest_s, slowest_s = flopsight.plan(**job, **layout).layouts[0].step_time_range_s
    assert fastest_s < step_s < slowest_s


@pytest.mark.parametrize("seed", range(40))
def test_the_search_finds_what_trying_everything_does(seed):
    draw = random.Random(seed)
    name = draw.choice(["llama-3.1-8b", "qwen3-32b", "deepseek-v2-lite", "gemma-2-9b", "gpt2"])
    devices, batch = draw.choice([1, 2, 8, 16, 24]), draw.choice([4, 24, 48, 96])
    framework = draw.choice(["megatron-lm", "torchtitan", "deepspeed", "nanotron", "hf", "hf"])
    job = job_of(name, devices, draw.choice([1024, 4096]), batch, framework=framework)
    search = LayoutSearch(job, JobSetup())
    trials = []
    for split in search._splits():
        for size, policy in itertools.product(
            search.micro_batches(split), {"none", job.partial_recompute or "none", "full"}
        ):
            trials += map(
                search.trial,
                search._with_chunks_and_zero(split._replace(micro_batch=size, recompute=policy)),
            )
    best_s = min((trial.step_s for trial in trials if trial.fits != "no"), default=None)
    found = search.fastest()
    assert (found and found.step_s) == best_s
    for trial in draw.sample(trials, min(20, len(trials))):
        assert sum(search.timer.parts(trial.layout).values()) == approx(trial.step_s)
        assert search.timer.least_step_s(trial.layout) <= trial.step_s
