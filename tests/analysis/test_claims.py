import random

import pytest

# 6 x 10B x 8,000 tokens/s is 480 TFLOP/s for each of the 64 devices.
JOB = "calc --params 10B --tokens-per-s 512k -n 64"
MFU = 480 / 989.4


def explanations(cli, job, claim):
    """The message of each finding that the claim adds, by its code."""
    before = cli(job)["codes"]
    findings = cli(job, f"--claimed-mfu {claim * 100:.4g}%")["findings"]
    return {each["code"]: each["message"] for each in findings if each["code"] not in before}


@pytest.mark.parametrize(
    "device", ["h100", "b300", "mi300x", "tpu-v6e", "b200 --dtype fp8", "x --peak-tflops 900"]
)
def test_the_fallback_to_an_a100s_peak(cli, device):
    found = explanations(cli, f"{JOB} --device {device}", 480 / 312)
    assert "an A100's peak of 312" in found["claim-other-peak"]


@pytest.mark.parametrize(
    ("device", "claim", "codes", "words"),
    [
        ("h100", MFU * 64, ["claim-device-count"], "all 64 devices are divided by the peak of one"),
        ("h100", MFU / 64, ["claim-device-count"], "divided by the peak of all 64"),
        ("h100", MFU * 8, ["claim-device-count"], "peak covers only 8 of the 64"),
        ("h100", MFU / 8, ["claim-device-count"], "tokens of 8 of the 64"),
        ("h100", MFU * 2, ["claim-device-count"], "counted 2 times"),
        ("h100", MFU / 2, ["sparse-peak"], "sparse"),
        ("h100", 64 * 480 / 312, ["claim-other-peak", "claim-device-count"], "A100"),
        ("h100", 480 / 312 * 4 / 3, ["claim-other-peak", "hfu-as-mfu"], "A100"),
        ("b200", MFU, ["claim-other-peak"], "an H100's peak"),
        ("tpu-v7", 480 / 2307, ["claim-device-count"], "two cores"),
        ("h100", 0.31, ["claim-unexplained"], "0.64x"),
    ],
)
def test_each_error_is_named(cli, device, claim, codes, words):
    found = explanations(cli, f"{JOB} --device {device}", claim)
    assert set(found) == set(codes)
    assert words in found[codes[0]]


def test_an_error_beside_another_convention(cli):
    """PaLM's count of Llama 2 7B is 6N + 12 x 32 layers x 4096 wide x 4096 long."""
    job = "calc --model llama-2-7b --seq-len 4k --tokens-per-s 80k -n 8 --device h100"
    params, attention = 6_738_415_616, 12 * 32 * 4096 * 4096
    found = explanations(cli, job, (6 * params + attention) * 10_000 / 312e12)
    assert set(found) == {"claim-other-peak", "claim-convention"}
    assert "palm" in found["claim-convention"]
    found = explanations(cli, job, (6 * params / 8 + attention) * 10_000 / 989.4e12)
    assert "shard of the parameters" in found["claim-device-count"]


def test_the_speed_of_one_device_may_be_that_of_a_larger_job(cli):
    found = explanations(cli, "calc --tflops 400 --device h100", 8 * 400 / 989.4)
    assert "tokens of 8 devices" in found["claim-device-count"]


def test_any_number_of_devices_taken_for_one_is_found(cli):
    draw = random.Random(0)
    for _ in range(20):
        devices, tflops = draw.randrange(5, 3000), draw.randrange(100, 700)
        job = f"calc --tflops {tflops} --device h100 -n {devices}"
        for factor in (devices, 1 / devices):
            claim = f"{tflops / 989.4 * factor * 100:.6f}%"
            assert "claim-device-count" in cli(job, "--claimed-mfu", claim)["codes"]


def test_the_model_is_asked_for_only_where_it_is_missing(cli):
    speed = "--seq-len 8k --tokens-per-s 3000 --device h100 --claimed-mfu 3.3%"
    for model, is_asked in (("--params 8B", True), ("--model llama-3-8b", False)):
        findings = cli(f"calc {model} {speed}")["findings"]
        (action,) = (each["action"] for each in findings if each["code"] == "claim-unexplained")
        assert ("--model" in action) == is_asked
