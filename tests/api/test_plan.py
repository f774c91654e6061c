"""`flopsight plan`, as a user gives it a model or a run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx
from support import fake_logs, fake_nccl, fake_traces
from support.fake_logs import EXACT, PEAK, TOKENS, megatron_header, printed, save

import flopsight

BIG = "plan --model llama-3.1-70b --device h100 -n 512 --seq-len 8k --global-batch 512"
SMALL = "plan --model llama-3-8b --device h100 --seq-len 8k"
WHOLE = "--tp 2 --pp 1 --cp 1 --zero 1 --micro-batch 1 --recompute none"
LAYOUT_KEYS = "tp pp vpp cp ep zero micro_batch recompute".split()


def log_of(tmp_path, step_s=2.5, **settings):
    settings = {"tensor_model_parallel_size": 4, "use_distributed_optimizer": True} | settings
    lines = printed(fake_logs.megatron, [30, 4, *[step_s] * 20])
    return save(tmp_path, megatron_header(**settings) + lines)


def test_the_best_layouts_use_every_device_and_add_up(cli):
    plan = cli(BIG)
    assert len(plan["layouts"]) == 3
    assert plan["layouts"] == sorted(plan["layouts"], key=lambda each: each["step_time_s"])
    assert "yes" in {layout["fits"] for layout in plan["layouts"]}
    # 80 layers of 855,638,016 weights and a head, and causal attention of width 8,192.
    token_flops = 6 * (80 * 855_638_016 + 128_256 * 8192) + 12 * 80 * 8192 * 8193 // 2
    for layout in plan["layouts"]:
        assert layout["dp"] * layout["tp"] * layout["pp"] * layout["cp"] == 512
        assert layout["mfu"] == approx(token_flops * 8192 / layout["step_time_s"] / PEAK)
        low, high = layout["step_time_range_s"]
        assert low < layout["step_time_s"] < high
        shares = {part["name"]: part["share"] for part in layout["waterfall"]}
        assert (sum(shares.values()), shares["model-arithmetic"]) == approx((1, layout["mfu"]))
        assert not any(part["measured"] for part in layout["waterfall"])
        assert layout["memory"]["used_bytes"] < 80 * 2**30
    for layout in plan["rejected"]:
        assert layout["step_time_s"] < plan["layouts"][0]["step_time_s"]
        assert "of 80.0 GiB" in layout["reason"]


def test_a_layout_that_is_given_back_has_the_same_figures(cli):
    best = cli(BIG)["layouts"][0]
    given = (f"--{key.replace('_', '-')} {best[key]}" for key in LAYOUT_KEYS)
    assert cli(BIG, *given)["layouts"] == [best]


def test_a_whole_layout_is_returned_even_if_it_does_not_fit(cli):
    plan = cli(BIG, "--tp 1 --pp 1 --cp 1 --zero 0 --micro-batch 1 --recompute none")
    assert [layout["fits"] for layout in plan["layouts"]] == ["no"]
    assert plan["layouts"][0]["memory_bytes"] > 18 * 70.5e9
    assert plan["codes"] == ["does-not-fit"]


@pytest.mark.parametrize(
    ("options", "constraint"),
    [
        ("-n 12 --tp 3", "32 attention heads"),
        ("-n 8 --tp 4 --pp 4", "multiple of 16 devices"),
        ("-n 64 --pp 64", "32 layers"),
        ("-n 8 --pp 1 --vpp 2", "only in a pipeline"),
        ("-n 8 --pp 8 --vpp 8", "more chunks"),
        ("-n 8 --tp 1 --pp 4 --vpp 2 --cp 1 --global-batch 4", "multiple of --pp micro-batches"),
        ("-n 8 --tp 8 --sequence-parallel --seq-len 1001", "8 equal parts"),
        ("--network-gbs 0", "for one node"),
        ("-n 8 --ep 2", "has none"),
        ("-n 8 --model mixtral-8x7b --ep 3", "8 experts"),
        ("-n 4 --model mixtral-8x7b --ep 8", "4 devices of a pipeline stage"),
        ("-n 6 --cp 3", "6 equal parts"),
        ("-n 8 --global-batch 12 --tp 1 --pp 1 --cp 1", "multiple of 8"),
        ("-n 8 --global-batch 12 --framework transformers", "multiple of 8"),
        ("-n 8 --global-batch 12 --micro-batch 8", "multiple of 8"),
        ("-n 8 --pp 2 --zero 2 --framework deepspeed", "DeepSpeed's pipelines"),
        ("-n 8 --pp 2 --vpp 2 --schedule gpipe", "only the interleaved"),
        ("-n 8 --model llama-3.1-405b", "raise --num-devices"),
        ("--zero 4", "0, 1, 2, 3"),
        ("--framework megatorn", "megatron-lm"),
        ("--device cpu", "not for a CPU"),
        ("--phase decode", "roofline"),
        ("--model t5-small", "one stack"),
        ("-n 1B", "1,048,576 devices"),
    ],
)
def test_an_impossible_layout_names_its_constraint(options, constraint, cli):
    assert constraint in cli.error(SMALL, options)


@pytest.mark.parametrize(
    ("slower", "faster"),
    [
        ("--recompute full", ""),
        ("", "--dtype fp8"),
        ("--attention flash2", "--attention te"),
        ("--no-fused-kernels", ""),
        ("--network-gbs 25", ""),
        ("--devices-per-node 1", ""),
        ("", "--tp-overlap"),
        ("", "--lora-rank 8"),
        ("--pp 4 --vpp 1", "--pp 4 --vpp 2"),
    ],
)
def test_each_option_moves_the_step_the_right_way(slower, faster, cli):
    def step_s(options):
        return cli(SMALL, "-n 32 --global-batch 32", WHOLE, options)["layouts"][0]["step_time_s"]

    assert step_s(slower) > 1.01 * step_s(faster)


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ("--lora-rank 8", "LoRA"),
        ("--device mi300x", "mi300x"),
        ("--model mixtral-8x7b", "experts"),
        ("--tp 16", "across nodes"),
    ],
)
def test_it_says_what_no_run_has_checked(options, part, cli):
    job = f"{SMALL} -n 64 --global-batch 64 --zero 1 --cp 1"
    assert cli(job)["unchecked"] == []
    assert part in " ".join(cli(job, options)["unchecked"])


def test_the_flags_set_the_best_layout(cli):
    flags = cli(SMALL, "-n 16 --global-batch 64", WHOLE)["flags"]
    assert "--tensor-model-parallel-size 2" in flags["megatron-lm"]
    assert "config.parallelism.data_parallel_shard_degree = 8" in flags["torchtitan"]
    deepspeed = json.loads(flags["deepspeed"])
    assert (deepspeed["gradient_accumulation_steps"], deepspeed["train_batch_size"]) == (8, 64)
    assert list(cli(SMALL, "-n 16 --framework torchtitan")["flags"]) == ["torchtitan"]


def test_more_devices_stop_paying_at_a_fixed_batch(cli):
    plan = cli(SMALL, "-n 8 --global-batch 16")
    *paying, last = plan["scaling"]
    assert all(point["speedup"] >= 1.5 for point in paying[1:])
    assert (last["speedup"] < 1.5, plan["most_useful_devices"]) == (True, paying[-1]["num_devices"])


def test_nccl_tests_replace_the_network(cli, tmp_path):
    """With nothing to hide it, the gradients' all-reduce takes its bytes over the measured rate."""
    test = save(tmp_path, fake_nccl.printed(4, latency_s=1e-5, bytes_per_s=20e9), "nccl.txt")
    job = "-n 32 --tp 1 --pp 1 --micro-batch 1 --recompute full --framework megatron-lm-2022"
    for given in (["--bench", test], [test]):
        parts = cli(SMALL, job, *given)["layouts"][0]["waterfall"]
        (seconds,) = [part["seconds"] for part in parts if part["name"] == "comm-all-reduce"]
        assert seconds == approx(2 * 4 * 8.03e9 * 31 / 32 / 20e9, rel=0.01)


@pytest.mark.parametrize("step_s", [2.2, 2.5, 9])
def test_a_log_is_reproduced_by_its_own_layout(step_s, cli, tmp_path):
    plan = cli("plan", log_of(tmp_path, step_s), "--device h100")
    current = plan["current"]
    assert (current["dp"], current["tp"], current["zero"], current["micro_batch"]) == (2, 4, 1, 1)
    assert current["step_time_s"] == approx(step_s, rel=1e-3)
    assert current["mfu"] == approx(EXACT * TOKENS / step_s / 8 / PEAK, rel=1e-3)
    assert plan["layouts"][0]["step_time_s"] <= step_s


def test_single_changes_are_ranked_by_their_gain(cli, tmp_path):
    log = log_of(tmp_path, 4, recompute_granularity="full", pipeline_model_parallel_size=2)
    changes = cli("plan", log, "--device h100")["changes"]
    assert {"recompute", "pp", "dtype", "num_devices"} <= {change["name"] for change in changes}
    speedups = [change["speedup"] for change in changes if change["fits"] != "no"]
    assert speedups == sorted(speedups, reverse=True)
    # Recompute is one forward pass in four.
    (recompute,) = [change for change in changes if change["name"] == "recompute"]
    assert (recompute["value"], recompute["speedup"]) == ("none", approx(4 / 3, rel=0.1))


def test_an_option_changes_what_the_log_says_and_fills_in_the_rest(cli, tmp_path):
    plan = cli("plan", log_of(tmp_path), "--device h100 -n 16 --tp 2")
    assert (plan["current"]["dp"], plan["current"]["tp"]) == (2, 4)
    assert (plan["num_devices"], plan["layouts"][0]["tp"], plan["global_batch"]) == (16, 2, 16)
    assert "that the run itself had the given --device" in plan["assumptions"]


def test_a_slow_run_slows_its_like_as_much(cli, tmp_path):
    def step_s(run_step_s):
        log = log_of(tmp_path, run_step_s)
        layout = "--tp 4 --pp 1 --cp 1 --zero 1 --micro-batch 1 --no-sequence-parallel"
        plan = cli("plan", log, "--device h100 --global-batch 64", layout)
        return plan["layouts"][0]["step_time_s"]

    assert (step_s(2.5), step_s(5)) == approx((10, 20), rel=0.03)


def test_a_record_calibrates_a_larger_job(fake_time, tmp_path):
    with flopsight.Meter("llama-3.2-1b", tmp_path, device="a100", seq_len=2048) as meter:
        for _ in range(9):
            fake_time.sleep(2)
            meter.step(tokens=16 * 2048)
    plan = flopsight.plan(tmp_path, num_devices=4)
    assert plan.current.step_time_s == approx(2, rel=1e-3)
    assert 0.5 < plan.layouts[0].step_time_s < 0.7


def test_every_form_has_the_best_layout_and_none_loads_torch():
    code = (
        "import sys, flopsight\n"
        "plan = flopsight.plan(model='llama-3-8b', device='h100', num_devices=8, seq_len='8k')\n"
        "words = plan.layouts[0].description\n"
        "assert words in plan.to_markdown() and words in plan.to_html()\n"
        "assert 'GiB allocated' in plan.to_html() and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_packed_documents_pay_for_their_own_attention(cli):
    def attention_s(workload):
        job = f"plan --model llama-3-8b --device h100 -n 16 {WHOLE} {workload}"
        best = cli(job, "--tokens 1048576")["layouts"][0]
        return sum(part["seconds"] for part in best["waterfall"] if "attention" in part["name"])

    packed_s = attention_s("--lengths 16x512 --packed --seq-len 8k")
    assert packed_s == approx(attention_s("--seq-len 512"))


def test_a_log_that_begins_with_nccl_tests_is_both(cli, tmp_path):
    log = log_of(tmp_path)
    log.write_text(fake_nccl.printed(1, bytes_per_s=200e9) + log.read_text())
    plan = cli("plan", log, "--device h100")
    assert plan["current"]["step_time_s"] == approx(2.5, rel=1e-3)
    assert "nccl-tests measured on 8 ranks in 1 node" in plan["assumptions"][-1]


def test_the_slowest_of_like_tests_counts_in_any_order(cli, tmp_path):
    slow = save(tmp_path, fake_nccl.printed(4, bytes_per_s=20e9), "slow.txt")
    fast = save(tmp_path, fake_nccl.printed(4, bytes_per_s=300e9), "fast.txt")
    steps_s = {
        cli(SMALL, "-n 32", WHOLE, *tests)["layouts"][0]["step_time_s"]
        for tests in ([slow], [slow, fast], [fast, slow])
    }
    assert len(steps_s) == 1


def test_a_step_of_one_pass_may_be_the_only_one_that_surely_fits(cli):
    """torch frees the gradients after a step, so the first micro-batch's forward pass has none."""
    job = "--model llama-3.1-8b --device a100 -n 1 --seq-len 1k --global-batch 4"
    layouts = cli("plan", job, "--framework transformers")["layouts"]
    assert [each["micro_batch"] for each in layouts if each["fits"] == "yes"] == [4]


def test_a_run_that_fits_against_our_count_is_still_a_candidate(cli, tmp_path):
    log = log_of(tmp_path, 9, tensor_model_parallel_size=1, use_distributed_optimizer=False)
    plan = cli("plan", log, "--device a100-sxm-40")
    assert plan["current"]["fits"] == "tight"
    assert plan["layouts"][0]["step_time_s"] <= plan["current"]["step_time_s"]
    assert any("estimated not to fit" in assumption for assumption in plan["assumptions"])


def test_an_option_that_describes_the_run_does_not_pin_the_search(cli, tmp_path):
    plan = cli("plan", log_of(tmp_path, 4), "--device h100 --recompute full")
    assert (plan["current"]["recompute"], plan["layouts"][0]["recompute"]) == ("full", "none")


def test_a_run_many_times_too_slow_promises_no_cure_from_its_host(cli, tmp_path):
    changes = cli("plan", log_of(tmp_path, 9), "--device h100")["changes"]
    for change in changes:
        least, most = change["speedup_range"]
        assert least <= change["speedup"] <= most
        assert change["name"] != "cuda_graphs" or least < 1.1


def test_recompute_of_a_few_layers_costs_their_share(cli, tmp_path):
    """4 of 32 layers are recomputed, which adds an eighth of a forward pass to three passes."""
    block = {"recompute_granularity": "full", "recompute_method": "block"}
    log = log_of(tmp_path, **block, recompute_num_layers=4, overlap_grad_reduce=False)
    changes = {each["name"]: each for each in cli("plan", log, "--device h100")["changes"]}
    assert changes["recompute"]["speedup"] == approx(1 + 1 / 8 / 3, abs=0.01)


def test_a_run_that_recomputes_a_few_layers_is_among_the_layouts_tried(cli, tmp_path):
    block = {"recompute_granularity": "full", "recompute_method": "block"}
    plan = cli("plan", log_of(tmp_path, **block, recompute_num_layers=4), "--device h100")
    (own,) = [t for t in plan["tried"] if all(t[k] == plan["current"][k] for k in LAYOUT_KEYS)]
    assert own["step_time_s"] == approx(2.5, rel=1e-3)


def test_a_log_without_overlap_is_told_to_turn_it_on(cli, tmp_path):
    log = log_of(tmp_path, overlap_grad_reduce=False, tensor_model_parallel_size=1)
    changes = cli("plan", log, "--device h100 --devices-per-node 4 --network-gbs 25")["changes"]
    assert "dp_overlap" in {change["name"] for change in changes}


def test_frozen_layers_are_not_recomputed(cli):
    def recompute_s(options):
        best = cli(SMALL, "-n 1 --global-batch 8 --micro-batch 1 --recompute full", options)
        parts = best["layouts"][0]["waterfall"]
        return sum(part["seconds"] for part in parts if part["name"] == "recompute")

    assert recompute_s("--frozen-layers 24") == approx(recompute_s("--frozen-layers 0") / 4)


def test_a_sequence_that_does_not_divide_gets_no_sequence_parallelism(cli):
    plan = cli("plan --model llama-3-8b --device h100 -n 8 --seq-len 1001 --tp 8")
    assert "--sequence-parallel" not in plan["flags"]["megatron-lm"]


def test_a_card_with_ecc_in_its_gddr_has_less_memory(cli):
    """`nvidia-smi` shows 46,068 MiB of an L40S."""
    plan = cli("plan --model gpt2 --device l40s")
    assert plan["capacity_bytes"] == approx(46068 * 2**20, rel=1e-3)


def h100_benchmark(tmp_path, flops_per_s):
    saved = json.loads((Path(__file__).parents[1] / "golden/bench-1-matmul.json").read_text())
    rates = {"burst_flops_per_s": flops_per_s, "sustained_flops_per_s": flops_per_s}
    saved |= {"device": "h100-sxm", "dtype": "bf16", **rates}
    saved["matmuls"] = [saved["matmuls"][0] | {"dtype": "bf16", **rates}]
    return save(tmp_path, json.dumps(saved), f"matmul-{flops_per_s:.0f}.json")


def test_a_benchmark_replaces_the_matmul_rate(cli, tmp_path):
    """On one device a step is a time that no matmul rate changes, and FLOPs over that rate."""
    job = "plan --model llama-3.2-1b --seq-len 2k -n 1 --batch 4 --micro-batch 4 --recompute none"
    step_s = [
        cli(job, "--bench", h100_benchmark(tmp_path, rate))["layouts"][0]["step_time_s"]
        for rate in (50e12, 100e12, 200e12)
    ]
    assert step_s[0] - step_s[1] == approx(2 * (step_s[1] - step_s[2]), rel=0.01)
    # The matmuls of 1.236B weights on 8,192 tokens take this long at 50 TFLOP/s. Attention adds
    # to that, and a job gets only a share of a benchmark's rate.
    least_s = 6 * 1.236e9 * 8192 / 50e12
    assert least_s < 2 * (step_s[0] - step_s[1]) < 1.5 * least_s


def test_a_benchmark_of_another_device_is_refused(cli, tmp_path):
    path = h100_benchmark(tmp_path, 600e12)
    assert "the device here is a100" in cli.error("plan --params 1B --device a100", path)


def test_a_profile_says_which_kernels_are_slow(cli, tmp_path):
    """Two steps of 2.4 s differ only in how matmuls and attention share them."""
    job = "--model llama-3.2-1b --seq-len 8k --global-batch 8 --micro-batch 1 --recompute none"
    attention_s = []
    for matmul_us in (900_000, 1_600_000):
        trace = fake_traces.Trace().step(0, 2_400_000).kernel(fake_traces.GEMM, 0, matmul_us)
        trace.kernel("void flash::flash_fwd_kernel<bf16>", matmul_us, 2_000_000)
        trace.kernel(fake_traces.ADD, 2_000_000, 2_400_000)
        current = cli("plan", trace.save(tmp_path / str(matmul_us)), job)["current"]
        assert current["step_time_s"] == approx(2.4, rel=1e-3)
        parts = {part["name"]: part["seconds"] for part in current["waterfall"]}
        attention_s.append(parts["attention-below-peak"])
    assert attention_s[0] - attention_s[1] == approx(0.7, rel=0.05)


def test_a_plan_for_lora_has_no_settings_of_full_training(cli):
    plan = cli("plan --model llama-3-8b --device a100 -n 8 --seq-len 2k --lora-rank 16")
    assert list(plan["flags"]) == ["deepspeed"]


def test_the_html_spells_out_only_the_abbreviations_that_its_layouts_use():
    plan = flopsight.plan(
        model="llama-3-8b",
        device="h100",
        num_devices=8,
        seq_len=8192,
        global_batch=64,
        tp=2,
        pp=1,
        cp=1,
    )
    page = plan.to_html()
    assert "DP: data parallel; TP: tensor parallel" in page
    assert "pipeline stages" not in page
