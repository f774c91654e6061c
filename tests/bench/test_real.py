"""Benchmarks that really run, briefly. How fast they run is not the tests' to judge."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import flopsight
from flopsight.bench import device, kernels, matmul, random_model, shapes
from flopsight.bench.saturation import SUITE, SUITE_VERSION
from flopsight.counting.load_config import load_config
from flopsight.reports.results.benchmark import MatmulShape

BRIEF = "--device cpu --quick --duration 0.1"
LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 1001}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(matmul, "_QUICK_SEARCH_S", 0.1)
    monkeypatch.setattr(shapes, "_QUICK_BUDGET_S", 0.5)
    (tmp_path / "tiny.json").write_text(json.dumps(LLAMA))


def test_every_precision_has_a_rate_or_a_reason(cli):
    result = cli("bench matmul", BRIEF)
    rates = {each["dtype"]: each for each in result["matmuls"]}
    assert list(rates) == ["fp32", "tf32", "fp16", "bf16", "fp8", "int8"]
    assert rates["tf32"]["status"] == rates["fp8"]["status"] == "unsupported"
    for each in rates.values():
        if window := each["window"]:
            m, n, k = each["shape"]
            done = 2 * m * n * k * window["iterations"] / window["seconds"]
            assert each["burst_flops_per_s"] >= each["sustained_flops_per_s"] == approx(done)
        else:
            assert (each["status"], each["burst_flops_per_s"]) == ("unsupported", None)
    assert result["sustained_flops_per_s"] == rates["fp32"]["sustained_flops_per_s"]
    assert result["saved"] == "flopsight-bench/matmul-0001.json"
    assert cli("report", result["saved"]) == result
    assert cli("bench matmul --dtype fp8", BRIEF)["saved"].endswith("0002.json")


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
@pytest.mark.parametrize(("dtype", "most"), [("fp32", 1e-6), ("bf16", 4e-3), ("fp16", 1e-3)])
def test_products_are_of_random_data_that_the_cache_has_not_kept(layout, dtype, most):
    products = kernels.TorchMatmuls(device.select_device("cpu"), dtype, cache_bytes=2**20)
    shape = MatmulShape(70, 90, 130, layout)
    assert 0 < products.error(shape) < most
    operands = products._operands(shape)
    assert sum(a.nbytes + b.nbytes for a, b, _ in operands) > 1.9 * 2**20
    assert len({a.data_ptr() for a, _, _ in operands}) == len(operands)
    assert operands[-1][1].float().std() == approx(1, abs=0.05)


def test_a_wrong_product_gives_no_rate(cli, monkeypatch):
    real = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: real(a, b, out=out).mul_(1.01))
    result = cli("bench matmul --dtype fp32", BRIEF)
    assert (result["sustained_flops_per_s"], result["codes"]) == (None, ["wrong-product"])


@pytest.mark.parametrize(
    ("card", "hip", "able"),
    [
        ((7, 0), None, "fp32 fp16"),
        ((8, 0), None, "fp32 tf32 fp16 bf16 int8"),
        ((8, 9), None, "fp32 tf32 fp16 bf16 fp8 int8"),
        ((9, 0), "gfx90a:xnack-", "fp32 fp16 bf16 int8"),
        ((9, 4), "gfx942", "fp32 tf32 fp16 bf16 fp8 int8"),
    ],
)
def test_what_a_card_executes(card, hip, able, monkeypatch):
    facts = SimpleNamespace(
        name="x", multi_processor_count=9, major=card[0], minor=card[1], gcnArchName=hip
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(torch.version, "hip", hip)
    rig = device.BenchRig(torch.device("cuda", 0))
    every = ["fp32", "tf32", "fp16", "bf16", "fp8", "int8"]
    assert [dtype for dtype in every if not rig.lacks(dtype)] == able.split()


def test_a_models_own_shapes(cli):
    result = cli("bench matmul --model tiny.json --seq-len 16 --micro-batch 2", BRIEF)
    found = {(each["pass"], *each["shape"]): each for each in result["shapes"]}
    assert {key[1:] for key in found if key[0] == "forward"} == {
        (32, 64, 64),
        (32, 128, 64),
        (32, 64, 128),
        (32, 1001, 64),
    }
    weights, attention = 2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 1001, 2 * 2 * 64 * 8.5
    assert found["weight_grad", 1001, 64, 32]["share"] == approx(
        64 * 1001 / 3 / (weights + attention)
    )
    assert {each["misaligned"] for each in found.values()} == {None, 1001}
    assert "badly-aligned" in result["codes"]
    assert 0 < result["mfu_ceiling"] <= 1
    assert cli("report", result["saved"]) == result
    split = cli("bench matmul --model tiny.json --seq-len 16 --phase inference --tp 2", BRIEF)
    sizes = {tuple(each["shape"][1:]) for each in split["shapes"]}
    assert sizes == {(32, 64), (64, 32), (64, 64), (501, 64)}


def test_shapes_of_a_model_with_no_reader_are_its_own_or_refused(cli, tmp_path):
    (tmp_path / "plain.json").write_text(json.dumps(LLAMA | {"model_type": "granite"}))
    result = cli("bench matmul --model plain.json --seq-len 16 --phase inference", BRIEF)
    assert [16, 1001, 64] in [each["shape"] for each in result["shapes"]]
    (tmp_path / "shared.json").write_text(json.dumps(LLAMA | {"model_type": "albert"}))
    assert "not known" in cli.error("bench matmul --model shared.json --seq-len 16", BRIEF)


def test_fp32_means_fp32_and_the_process_keeps_its_own_setting(request):
    rig, matmul = device.select_device("cpu"), torch.backends.cuda.matmul
    new = hasattr(matmul, "fp32_precision")
    key, on, off = ("fp32_precision", "tf32", "ieee") if new else ("allow_tf32", True, False)
    request.addfinalizer(partial(setattr, matmul, key, getattr(matmul, key)))
    setattr(matmul, key, on)
    rig.is_gpu = True
    with rig.precision("fp32"):
        assert getattr(matmul, key) == off
    assert getattr(matmul, key) == on


def test_memory(cli):
    result = cli("bench memory", BRIEF)
    assert result["buffer_bytes"] >= 2 * result["cache_bytes"]
    for kernel, buffers in zip(result["kernels"], (1, 2, 3), strict=True):
        moved = buffers * result["buffer_bytes"] * kernel["window"]["iterations"]
        assert kernel["bytes_per_s"] == approx(moved / kernel["window"]["seconds"], rel=0.01)
    ridge = result["sustained_flops_per_s"] / max(k["bytes_per_s"] for k in result["kernels"])
    assert result["ridge_flops_per_byte"] == approx(ridge)


def test_any_model_for_training_and_inference(cli):
    result = cli("bench model --model tiny.json --seq-len 16 --max-batch 3", BRIEF)
    train, infer = result["workloads"]
    forward = 2 * 16 * (2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 1001 + 2 * 2 * 64 * 8.5)
    assert (train["flops_per_sample"], infer["flops_per_sample"]) == (3 * forward, forward)
    for each in (train, infer):
        assert [point["batch"] for point in each["curve"]][:2] == [1, 2][: len(each["curve"])]
        done = each["batch"] * each["window"]["iterations"] / each["window"]["seconds"]
        assert (each["samples_per_s"], each["tokens_per_s"]) == approx((done, 16 * done))
        assert each["mfu"] == approx(done * each["flops_per_sample"] / result["peak_flops_per_s"])
    assert {"torch", "transformers", "flopsight"} <= set(result["software"])


def test_the_suite_is_what_its_version_says_and_needs_no_download(cli):
    built = [random_model.meta_model(load_config(task.model)[0], task.name) for task in SUITE]
    # The published sizes of the four checkpoints.
    assert [each.num_parameters() for each in built] == [
        66_985_530,
        76_961_152,
        124_439_808,
        86_567_656,
    ]
    tasks = [
        ("train", 128, None),
        ("inference", 128, 32),
        ("train", 256, None),
        ("inference", None, None),
    ]
    assert (SUITE_VERSION, [task[2:] for task in SUITE]) == (1, tasks)
    result = cli(
        "bench model --max-batch 1 --only flan-t5-small-inference vit-base-inference", BRIEF
    )
    found = [(w["seq_len"], w["params"]) for w in result["workloads"] if w["mfu"]]
    assert (result["suite_version"], found) == (1, [(128, 76_961_152), (None, 86_567_656)])


def command(words):
    return [sys.executable, "-m", *words.split()]


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_cpu_that_runs_out_of_memory(tmp_path):
    """The logits of one sequence are 512 × 25,000 × 4 bytes, which is 51 MB."""
    (tmp_path / "wide.json").write_text(
        json.dumps(LLAMA | {"vocab_size": 25_000, "hidden_size": 8})
    )
    words = (
        "flopsight bench model --model wide.json --device cpu --duration 0.4 --json --max-memory"
    )
    done = subprocess.run(command(f"{words} 130MB"), capture_output=True, check=True)
    result = json.loads(done.stdout)
    train, infer = result["workloads"]
    assert (train["stopped"], train["batch"], infer["stopped"]) == ("memory", None, "memory")
    assert infer["samples_per_s"] > 0
    assert "does-not-fit" in [finding["code"] for finding in result["findings"]]


def test_ctrl_c_keeps_what_has_finished(tmp_path):
    words = "flopsight bench memory --device cpu --duration 1 --json --out kept.json"
    with subprocess.Popen(
        command(words),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while not (tmp_path / "kept.json").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.read())
    assert (process.returncode, result["complete"]) == (130, False)
    assert result["kernels"][0]["bytes_per_s"] > 0
    assert json.loads((tmp_path / "kept.json").read_text()) == result


@pytest.mark.parametrize(
    "kind", ["matmul --dtype fp32 fp8", "model --model tiny.json --max-batch 2"]
)
def test_all_devices_at_once(kind, tmp_path):
    launch = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m"
    done = subprocess.run(
        command(f"{launch} -- flopsight bench {kind} {BRIEF} --json"),
        capture_output=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr.decode()
    result = json.loads(done.stdout)
    own = result["spreads"][0]
    slowest = result["sustained_flops_per_s"] or result["workloads"][0]["samples_per_s"]
    assert (result["num_devices"], slowest) == (2, min(own["values"]))
    assert own["cost"] == approx(1 - 2 * slowest / sum(own["values"]))
    assert len(list((tmp_path / "flopsight-bench").iterdir())) == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("disk", "matmul, memory, model"),
        ("matmul --device h100", "this machine"),
        ("matmul --dtype fp4", "--dtype"),
        ("matmul --seq-len 8k", "--model"),
        ("matmul --out tiny.json", "not a matmul benchmark"),
        ("matmul --out tiny.json/x", "cannot write"),
        ("matmul --model llama-3-8b --tp 7", "32 heads"),
        ("memory --model gpt2", "no option --model"),
        ("model --only bert", "distilbert-train"),
        ("model --model gpt2 --seq-len 8k", "1,024"),
        ("model --dtype int8", "--dtype"),
        ("model --duration 0", "--duration"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, said, cli, tmp_path):
    assert said in cli.error("bench", words)
    assert json.loads((tmp_path / "tiny.json").read_text()) == LLAMA


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["matmul", "memory", "model"])
def test_on_a_gpu(kind):
    found = flopsight.benchmark(kind, quick=True)
    assert found.complete
    assert "wrong-product" not in [finding.code for finding in found.findings]
    if kind == "model":
        assert all(0 < each.mfu < 1 for each in found.workloads)
    else:
        assert 0.3 < found.sustained_flops_per_s / found.peak_flops_per_s < 1.15


def test_the_group_that_gathers_is_freed_before_python_exits(tmp_path):
    """Gloo's threads would abort the process if they released a tensor while it exits."""
    script = tmp_path / "ranks.py"
    script.write_text(
        "import weakref\n"
        "from flopsight.bench.rank_group import join_ranks\n"
        "with join_ranks() as ranks:\n"
        "    import torch.distributed.nn\n"
        "    group = weakref.ref(ranks._group)\n"
        "    assert ranks.gather(ranks.rank) == [0, 1]\n"
        "assert group() is None\n"
    )
    launch = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    done = subprocess.run([*command(launch), script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
