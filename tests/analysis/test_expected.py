"""The verdict on training, against the MFU that the planner expects."""

import pytest
import torch
from pytest import approx
from support import fake_logs, tiny
from support.fake_logs import JOB, megatron_header, printed, save

import flopsight

LLAMA = "--model llama-3-8b --seq-len 8k --global-batch 64 --device h100 -n 16"


def test_the_expected_range_is_the_best_plans(cli):
    best = cli("plan", LLAMA)["layouts"][0]
    report = cli("calc", LLAMA, "--step-time", best["step_time_s"])
    assert report["expected_mfu"] == report["verdict"]["band"] == approx(best["mfu_range"])
    assert report["expected_layout"].items() <= best.items()


@pytest.mark.parametrize(("factor", "side"), [(0.7, "above"), (1, "within"), (1.5, "below")])
def test_a_known_layout_is_judged_by_its_own_prediction(factor, side, cli):
    layout = "--tp 8 --pp 2 --micro-batch 1 --recompute full"
    step_s = cli("plan", LLAMA, layout)["layouts"][0]["step_time_s"]
    report = cli("calc", LLAMA, layout, "--step-time", factor * step_s)
    assert report["verdict"]["status"] == f"{side}-expected"
    assert "its layout" in report["verdict"]["message"]
    assert (f"{side}-expected" in report["codes"]) == (side != "within")
    assert "faster-layout" in report["codes"]


@pytest.mark.parametrize("convention", ["6nd", "palm", "torchtitan"])
def test_every_verdict_speaks_in_the_headlines_convention(convention, cli):
    exact = cli("calc", LLAMA, "--step-time 5")
    other = cli("calc", LLAMA, "--step-time 5 --convention", convention)
    ratio = other["mfu"] / exact["mfu"]
    assert other["expected_mfu"] == approx([ratio * end for end in exact["expected_mfu"]])
    for key in ("verdict", "band_verdict"):
        assert other[key]["status"] == exact[key]["status"]
        assert other[key]["band"] == approx([ratio * end for end in exact[key]["band"]])
        assert other[key]["message"].startswith(f"{other['mfu']:.1%} is ")


@pytest.mark.parametrize(
    "job",
    [
        "--model llama-3-8b --device b200 -n 8",
        "--model llama-3-8b --device mi300x --lora-rank 16",
        "--model llama-3-8b --device rtx-4090 --lora-rank 16",
        "--model deepseek-v3 --device gb300 --dtype fp8 -n 256",
        "--model nemotron-h-56b --device h200 -n 64",
        "--model bert-base-uncased --seq-len 512 --device t4 --dtype fp16",
        "--model llama-3.1-405b --device tpu-v5p -n 1024",
        "--model llama-3.2-1b --device a100-mig-3g.40gb",
        "--model gpt2 --device ascend-910b -n 7 --global-batch 100",
        "--params 70B --device h100",
        "--params 3M --device a100",
        "--params 671B --active-params 37B --device h800-sxm -n 2048",
    ],
)
def test_every_training_run_on_a_known_accelerator_is_judged(job, cli):
    report = cli("calc --seq-len 2k --target-mfu 20%", job)
    low, high = report["expected_mfu"]
    assert 0 < low < high <= 1
    assert report["verdict"]["status"].endswith("-expected")


def test_what_cannot_be_predicted_is_set_against_the_matmul_rate(cli):
    report = cli("calc --tflops 360 --device b200")
    assert (report["expected_mfu"], report["verdict"]["status"]) == (None, "under-ceiling")
    assert report["verdict"]["band"] == approx((0.45 * 1439 / 2250, 1439 / 2250), rel=1e-3)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--model llama-3-8b --device h100 -n 8 --tp 3", "32 attention heads"),
        ("--model llama-3-8b --device h100 -n 8 --pp 3", "multiple of 3 devices"),
        ("--model llama-3-8b --device h100 -n 6 --cp 3", "6 equal parts"),
        ("--model gpt2 --device h100 -n 64 --global-batch 8 --framework hf", "multiple of 64"),
        ("--model llama-3-8b --peak-tflops 900 --zero 3", "--zero applies to the expected MFU"),
        (
            "--model llama-3-8b --device h100 --phase prefill --pp 2",
            "--pp applies to the expected MFU",
        ),
    ],
)
def test_a_layout_that_is_impossible_or_of_no_use_is_refused(command, cause, cli):
    assert cause in cli.error("calc --seq-len 2k --tokens-per-s 900", command)


def shares(report):
    return {part["name"]: part["share"] for part in report["waterfall"]}


def test_a_small_micro_batch_under_tensor_parallelism_is_named(cli, tmp_path):
    header = megatron_header(seq_length=1024, tensor_model_parallel_size=4)
    log = save(tmp_path, header + printed(fake_logs.megatron, [4] * 30))
    report = cli("report", log, "--model llama-3-8b --device a100")
    (finding,) = [each for each in report["findings"] if each["code"] == "below-expected"]
    assert "a micro-batch of 1,024 tokens under TP 4" in finding["message"]
    # What the prediction cannot account for is not spread over its parts.
    assert shares(report)["unexplained"] > 0.2


def test_a_log_as_fast_as_expected_has_a_whole_modelled_waterfall(cli, tmp_path):
    header = megatron_header(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2, recompute_granularity="full"
    )
    log = save(tmp_path, header + printed(fake_logs.megatron, [3] * 30))
    report = cli("report", log, "--device h100")
    parts = shares(report)
    assert report["verdict"]["status"] == "within-expected"
    assert (sum(parts.values()), parts["unexplained"]) == approx((1, 0), abs=1e-9)
    assert parts["model-arithmetic"] == approx(report["sustained_mfu"])
    assert {"pipeline-bubble", "recompute", "comm-all-reduce", "matmul-below-peak"} <= parts.keys()
    assert not any(p["measured"] for p in report["waterfall"] if p["name"] != "unexplained")


TITAN = (
    "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=1\n"
)
OLD_TITAN = "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]\n"
SELECTIVE = "local batch size 2\nApplied selective activation checkpointing to the model\n"


@pytest.mark.parametrize(
    ("header", "line", "layout"),
    [
        (
            megatron_header(
                tensor_model_parallel_size=2,
                pipeline_model_parallel_size=2,
                virtual_pipeline_model_parallel_size=4,
                context_parallel_size=2,
                sequence_parallel=True,
                use_distributed_optimizer=False,
                recompute_granularity="full",
                recompute_method="block",
            ),
            fake_logs.megatron,
            {"dp": 1, "tp": 2, "pp": 2, "vpp": 4, "cp": 2, "zero": 0, "recompute": "layers"},
        ),
        (TITAN + SELECTIVE, fake_logs.torchtitan, {"dp": 4, "tp": 2, "recompute": "selective-op"}),
        (OLD_TITAN + SELECTIVE, fake_logs.torchtitan, {"tp": 2, "zero": 3, "micro_batch": 2}),
        (
            "zero_optimization_stage ...... 2\ntrain_micro_batch_size_per_gpu  2\n",
            fake_logs.deepspeed,
            {"dp": 8, "zero": 2, "micro_batch": 2},
        ),
    ],
    ids=["megatron", "torchtitan", "older torchtitan", "deepspeed"],
)
def test_a_logs_own_layout_is_read(header, line, layout, cli, tmp_path):
    report = cli("report", save(tmp_path, header + printed(line)), JOB)
    assert layout.items() <= report["expected_layout"].items()


def test_a_record_keeps_the_models_shape(fake_time, tmp_path):
    with flopsight.Meter("qwen3-0.6b", tmp_path, device="h100", seq_len=1024) as meter:
        for _ in range(9):
            fake_time.sleep(1)
            meter.step(tokens=64 * 1024)
    typed = flopsight.calc(
        "qwen3-0.6b",
        device="h100",
        seq_len=1024,
        global_batch=64,
        step_time=1,
        recompute="none",
    )
    assert flopsight.report(tmp_path).expected_mfu == approx(typed.expected_mfu)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_live_job_is_predicted_by_its_own_model_and_passes(lora_rank, fake_time, tmp_path):
    model = tiny.model()
    config = model.config.to_dict()
    if lora_rank:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    ids = torch.ones(2, 16, dtype=int)
    with flopsight.Meter(model, tmp_path, device="a100", dtype="bf16") as meter:
        for _ in range(8):
            for _ in range(3):
                model(input_ids=ids, labels=ids).loss.backward()
                meter.add({"input_ids": ids})
            fake_time.sleep(1)
            meter.step()
    typed = flopsight.calc(
        config,
        **{"device": "a100", "seq_len": 16, "global_batch": 6, "step_time": 1},
        **{"micro_batch": 2, "framework": "transformers", "lora_rank": lora_rank},
    )
    assert flopsight.report(tmp_path).expected_mfu == approx(typed.expected_mfu, rel=0.02)


@pytest.mark.parametrize(
    "job",
    ["--model llama-3-8b --global-batch 1e17", "--model llama-3-8b -n 1e17", "--params 1e30"],
)
def test_a_job_past_the_planners_limits_gets_no_prediction(job, cli):
    assert cli("calc --device h100 --seq-len 2k --target-mfu 30%", job)["expected_mfu"] is None


def test_a_batch_that_was_rounded_is_listed(cli):
    job = "--model gpt2 --seq-len 1k --device a100 -n 7 --global-batch 100 --step-time 1"
    assert "a batch of 105" in cli("calc", job, "--framework hf")["expected_basis"]


def test_no_job_is_expected_to_beat_a_peak_that_the_user_gives(cli):
    low, high = cli("calc", LLAMA, "--step-time 5 --peak-tflops 400")["expected_mfu"]
    assert 0.5 < low < high < 1.05


def test_a_run_with_no_steady_step_has_an_expected_range_and_nothing_to_judge():
    with flopsight.Meter("llama-3-8b", device="h100", seq_len=8192, num_devices=8) as meter:
        meter.step(tokens=131072)
    report = meter.report()
    assert report.expected_mfu
    assert report.verdict.message == "There is no MFU to judge."
