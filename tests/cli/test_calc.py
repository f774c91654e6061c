import csv
import json
import subprocess
import sys

import pytest
from pytest import approx

import flopsight

BIG = "calc --params 70.6B --tokens 4M --step-time 6.2 --device h100 -n 512"
LLAMA = "calc --model llama-3-8b --seq-len 8k --tokens-per-s 6,785 --device h100"


def test_70b_on_512_h100_is_above_the_band(cli):
    report = cli(BIG)
    assert report["mfu"] == report["hfu"] == approx(6 * 70.6e9 * 4e6 / 6.2 / 512 / 989.4e12)
    assert (report["convention"], report["model_flops_per_token"]) == ("6nd", 423_600_000_000)
    assert (report["num_devices"], report["step_time_s"]) == (512, 6.2)
    assert report["mfu_vs_sustained_peak"] == approx(report["mfu"] * 989.4 / 786)
    [finding] = report["findings"]
    assert finding["code"] == "above-band"
    assert all(word in finding["action"] for word in ("loader", "optimizer", "padding"))


def test_the_arithmetic_is_printed_with_units(cli):
    headline, _, arithmetic, *_ = cli.text(BIG).split("\n\n")
    assert headline == "MFU 53.9% (Model FLOPS Utilization, 6ND rule)"
    assert " ".join(arithmetic.partition("  expected for")[0].split()) == " ".join(
        [
            "model 70.6B parameters, counted from its size alone; training",
            "work 6 × 70.6B parameters = 423.6 GFLOP/token",
            "throughput 4M tokens ÷ 6.2 s = 645,161 tokens/s",
            "achieved 423.6 GFLOP/token × 645,161 tokens/s ÷ 512 devices = 533.8 TFLOP/s",
            "per device",
            "peak 989.4 TFLOP/s each: 512 × NVIDIA H100 SXM5 80GB (h100-sxm), dense bf16,",
            "from the datasheet",
            "MFU 533.8 TFLOP/s ÷ 989.4 TFLOP/s = 53.9%",
        ]
    )


def test_published_runs(cli):
    llama = cli(
        "calc --params 65B --layers 80 --heads 64 --head-dim 128 --seq-len 2048",
        "--tokens-per-s 778,240 --device A100 -n 2,048",
    )
    assert (llama["convention"], round(llama["mfu"], 4)) == ("palm", 0.4946)
    palm = cli(
        "calc --params 540.35B --layers 118 --heads 48 --head-dim 256 --seq-len 2048",
        "--tokens-per-s 238,300 --device tpu-v4 -n 6144",
    )
    assert palm["mfu_by_convention"] == approx({"palm": 0.462, "6nd": 0.457}, abs=5e-4)
    assert cli("calc --tflops 400 --device h100")["mfu"] == approx(0.404, abs=5e-4)
    titan = cli(LLAMA)
    assert (titan["convention"], round(titan["mfu"], 3)) == ("exact", 0.353)
    assert round(titan["mfu_by_convention"]["unmasked"], 3) == 0.397


def test_every_way_to_give_the_speed_agrees(cli):
    base = "calc --model llama-3-8b --seq-len 4096 --device h100 -n 8"
    by_batch = cli(base, "--global-batch 64 --micro-batch 2 --step-time 4000ms")
    assert (by_batch["global_batch"], by_batch["micro_batch"]) == (64, 2)
    for speed in ("--tokens 256Ki --step-time 4", "--tokens-per-s 65536"):
        assert cli(base, speed)["mfu"] == approx(by_batch["mfu"])
    assert "global batch 64, micro-batch 2" in cli.text(
        base, "--global-batch 64 --micro-batch 2 --step-time 4"
    )


def test_it_solves_for_throughput_and_days(cli):
    plan = cli("calc --params 8B --target-mfu 40% --token-budget 15T --device h100 -n 1024")
    rate = 0.4 * 989.4e12 * 1024 / 48e9
    assert (plan["tokens_per_s"], plan["days_to_train"]) == approx((rate, 15e12 / rate / 86400))


def test_recompute_raises_hfu_alone(cli):
    plain, again = cli(BIG), cli(BIG, "--recompute full")
    assert (again["mfu"], again["hfu"]) == approx((plain["mfu"], plain["mfu"] * 4 / 3))
    assert cli(BIG, "--recompute selective")["hfu"] is None


def at(share, *, params=70e9, peak=989.4e12, device="h100"):
    rate = share * peak / (6 * params)
    return f"calc --params {params:.0f} --tokens-per-s {rate} --device {device}"


@pytest.mark.parametrize(
    ("share", "status", "words"),
    [
        (0.40, "within-band", ""),
        (0.35, "within-band", ""),
        (0.34, "below-band", "Profile before adding GPUs"),
        (0.30, "below-band", "one findable fault"),
        (0.20, "below-band", "several faults"),
        (1.10, "above-peak", "no device can exceed"),
    ],
)
def test_verdicts_on_h100(cli, share, status, words):
    report = cli(at(share))
    assert (report["band_verdict"] or report["verdict"])["status"] == status
    assert (status in report["codes"]) == (status != "within-band")
    assert words in json.dumps(report["findings"])


def test_a100_has_its_own_band(cli):
    assert cli(at(0.55, peak=312e12, device="a100"))["band_verdict"]["status"] == "within-band"
    assert "below-band" in cli(at(0.40, peak=312e12, device="a100"))["codes"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (f"{at(0.2, device='a100')} --active-params 13B", "MoE"),
        (f"{at(0.2)} --seq-len 128k", "long context"),
        (at(0.2, params=125e6), "small model"),
        (f"{at(0.2)} --seq-len 512 --micro-batch 1", "small batch"),
        (f"{at(0.2)} --phase decode", "decode"),
    ],
)
def test_the_band_is_not_applied_where_it_does_not_hold(cli, command, reason):
    report = cli(command)
    assert report["band_verdict"]["status"] == "not-judged"
    assert reason in report["band_verdict"]["message"]
    assert "below-band" not in report["codes"]


@pytest.mark.parametrize("device", ["--device h100", ""])
def test_a_sparse_peak_is_flagged(cli, device):
    report = cli("calc --tflops 400 --peak-tflops 1,979", device)
    assert (report["codes"], round(report["mfu"], 3)) == (["sparse-peak"], 0.202)
    assert cli("calc --tflops 400 --peak-tflops 1979 --dtype fp8", device)["codes"] == []


@pytest.mark.parametrize(
    ("command", "claim", "code"),
    [
        (BIG, "54%", "claim-matches"),
        (BIG, "27%", "sparse-peak"),
        (BIG, "0.72", "hfu-as-mfu"),
        (LLAMA, "39.73", "claim-convention"),
        # 6·671B·1000 tokens/s is 25.4% of 16 H100s; the 37B that are active make 1.4%.
        ("calc --params 671B --active-params 37B --tokens-per-s 1000 --device h100 -n 16", "25.4%",
         "total-vs-active"),
        (BIG, "88%", "claim-unexplained"),
    ],
)  # fmt: skip
def test_a_claim_is_explained(cli, command, claim, code):
    explanations = set(cli(command, "--claimed-mfu", claim)["codes"]) - set(cli(command)["codes"])
    assert explanations == {code}


def test_fp8_shows_the_16_bit_figure_too(cli):
    report = cli(LLAMA.replace("6,785", "7865"), "--dtype fp8 --convention torchtitan")
    assert (report["mfu"], report["mfu_vs_16bit_peak"]) == approx((0.230, 0.4606), abs=4e-4)


def test_mixed_precision_blends_the_peak(cli):
    # Of 51,471,187,968 FLOPs a token, the MLPs have 6·32·3·4096·14336, at twice the rate.
    fast = 6 * 32 * 3 * 4096 * 14336 / 51_471_187_968
    report = cli(LLAMA, "--component-dtype mlp=fp8")
    assert report["peak_flops_per_s"] == approx(989.4e12 / (1 - fast / 2), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--params 7B --tokens 1M --step-time 0", "greater than zero"),
        ("--params 7B --tokens 1M --step-time -2", "greater than zero"),
        ("--params 7B --tokens 1M --step-time 6,2", "ambiguous"),
        ("--params 7B --tokens 1M", "no speed"),
        ("--params 7B --step-time 1", "size of a step"),
        ("--tokens-per-s 100", "no model"),
        ("--params 7B --tokens 1M --step-time 1 --tokens-per-s 5", "--tokens-per-s is 5"),
        ("--params 7B --tokens 1M --global-batch 8 --seq-len 8k --step-time 1", "65,536"),
        ("--params 7B --tokens-per-s 5 --tflops 400", "already the speed"),
        ("--params 7B --tokens-per-s 5 --mfu 0.4", "--claimed-mfu"),
        ("--params 7B --active-params 8B --tokens-per-s 5", "more than --params"),
        ("--params 70B --model llama-3-8b --tokens-per-s 5", "has 8.03B"),
        ("--model llama-3-8b --layers 2 --tokens-per-s 5", "already has a shape"),
        ("--params 7B --layers 2 --tokens-per-s 5", "incomplete"),
        ("--params 7B --tokens-per-s 5 --convention exact", "--model"),
        ("--model gpt2 --tokens-per-s 5 --convention exact", "--seq-len"),
        ("--params 7B --tokens-per-s 5 --convention megatorn", "megatron"),
        ("--params 7B --tokens-per-s 5 -n 0", "--num-devices"),
        ("--params 7B --tokens-per-s 5 --recompute some", "none, selective, modules"),
        ("--params 7B --tokens-per-s 5 --bogus", "--bogus"),
    ],
)
def test_bad_input_exits_2_with_the_cause(cli, options, cause):
    assert cause in cli.error("calc --device h100", options)


def test_a_device_is_never_assumed(cli):
    assert "--device" in cli.error("calc --tflops 400")


@pytest.mark.parametrize("command", [LLAMA, "flops deepseek-v3", "devices"])
def test_light_commands_load_neither_torch_nor_numpy(command):
    code = (
        f"import sys; from flopsight.cli.main import main; assert main({command.split()}) == 0;"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_calc_on_a_built_in_device_leaves_out_the_slow_imports():
    slow = {"shutil", "textwrap", "flopsight.hardware.catalogue_cells", "flopsight.hardware.mig"}
    command = "calc --model llama-3-8b --seq-len 8k --tokens-per-s 6785 --device h100 --json"
    code = (
        "import sys; before = set(sys.modules); from flopsight.cli.main import main;"
        f"assert main({command.split()}) == 0; assert not {slow} & (set(sys.modules) - before)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


CONVENTIONS = {"all+full": "palm", "all+none": "6nd", "matmul+full": "unmasked"}


def options_of(row, reference):
    options = {
        "seq_len": row["seq_len"] or None,
        "tokens_per_s": row["tokens_per_s"],
        "num_devices": row["devices"],
        "peak_tflops": row["peak_tflops_used"],
        "convention": CONVENTIONS.get(row["convention"], "exact"),
    }
    if row["config"]:
        path = reference / "configs" / row["config"].rpartition("/")[2]
        return {**options, "model": path.with_name(path.name.removesuffix(".json") + ".json"),
                "mtp": row["mtp"] not in ("", "0")}  # fmt: skip
    if row["convention"].startswith("all"):
        shape = ("params", "layers", "hidden")[: 1 + 2 * (row["convention"] == "all+full")]
        return {**options, **{key: row[key] for key in shape}}
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
    mlp = "gated" if row["gated"] == "yes" else "plain"
    return {**options, **{key: row[key] for key in shape}, "mlp": mlp}


@pytest.mark.parametrize(("unverified", "rows"), [(False, 430), (True, 399)])
def test_published_runs_reproduce_within_one_percent(reference, unverified, rows):
    with (reference / "runs.csv").open() as file:
        oracle = [row for row in csv.DictReader(file) if row["oracle"] == "yes"]
    oracle = [row for row in oracle if row["id"].startswith("hagemann") == unverified]
    assert len(oracle) == rows
    for row in oracle:
        report = flopsight.calc(**options_of(row, reference))
        if row["check"] == "mfu":
            assert report.mfu == approx(float(row["reported_mfu"]), rel=0.01), row["id"]
        else:
            reported = float(row["reported_tflops_per_device"]) * 1e12
            assert report.model_flops_per_s_per_device == approx(reported, rel=0.01), row["id"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tokens 4M --step-time 1,234", "ambiguous"),
        ("--tokens 4M --step-time -6.2s", "greater than zero"),
        ("--target-mfu 140%", "no device exceeds its peak"),
        ("--tflops 100 --dtype fp8 --peak-tflops 600", "no native fp8"),
    ],
)
def test_more_input_that_has_no_answer(cli, options, cause):
    assert cause in cli.error("calc --params 8B --device a100", options)


def test_a_size_without_its_suffix_is_noticed(cli):
    assert "implausibly-low" in cli("calc --params 70 --tokens-per-s 1M --device h100")["codes"]


def test_active_parameters_alone_are_an_moe(cli):
    result = cli("calc --active-params 37B --tokens-per-s 1000 --device h100")
    assert (result["params"], result["peer_verdict"]["status"]) == (None, "below-peers")
    assert "MoE" in result["band_verdict"]["message"]
    assert result["mfu"] == pytest.approx(6 * 37e9 * 1000 / 989.4e12, rel=1e-3)


def test_a_precision_for_a_part_that_the_model_lacks_is_refused(cli):
    assert "has no experts" in cli.error("flops llama-3-8b --component-dtype experts=fp8")
