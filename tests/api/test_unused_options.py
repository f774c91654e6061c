"""An option that nothing would use is refused by name, and every value is parsed."""

import re
from pathlib import Path

import pytest

import flopsight
from flopsight.api.options.declaration import options_of

GOLDEN = Path(__file__).parents[1] / "golden"
TRAINING = GOLDEN / "record-1-train"
WATCH = GOLDEN / "record-1-watch.jsonl"
BENCHMARK = GOLDEN / "bench-1-matmul.json"
LOG_JOB = {"params": "1B", "device": "h100", "num_devices": 1}
COUNTERS_JOB = {"params": "1B", "tokens_per_s": 1000}


def refusal_of(keyword):
    return pytest.raises(flopsight.InputError, match=re.escape(f"{keyword}="))


@pytest.fixture
def evidence(tmp_path):
    """The paths of each kind of evidence, with the options that it needs for a report."""
    table = tmp_path / "table.csv"
    table.write_text("step,tokens_per_s\n" + "".join(f"{n},50000\n" for n in range(1, 21)))
    counters = tmp_path / "counters.prom"
    labels = '{gpu="0",UUID="GPU-0",modelName="NVIDIA H100 80GB HBM3",Hostname="a"}'
    counters.write_text(
        f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{labels} 0.4\nDCGM_FI_DEV_SM_CLOCK{labels} 1700\n"
    )
    return {
        "training": ([TRAINING], {}),
        "watch": ([WATCH], {}),
        "benchmark": ([BENCHMARK], {}),
        "training and model": ([TRAINING], {"model": "gpt2"}),
        "table": ([table], LOG_JOB),
        "table and batch": ([table], {**LOG_JOB, "tokens": 50_000}),
        "training and table": ([TRAINING, table], {}),
        "counters": ([counters], {}),
        "counters and speed": ([counters], COUNTERS_JOB),
    }


@pytest.mark.parametrize(
    ("kind", "keyword", "value"),
    [
        ("watch", "kernels_file", "nope"),
        ("watch", "lora_rank", 8),
        ("watch", "tokens", 5),
        ("watch", "component_dtype", ["mlp=fp8"]),
        ("watch", "seq_len", 128),
        ("watch", "clock_mhz", 1400),
        ("watch", "claimed_mfu", "40%"),
        ("watch", "gpus", 0),
        ("training", "lora_rank", 8),
        ("training", "tokens", 5),
        ("training", "kv_dtype", "fp8"),
        ("training", "jobs", 2),
        ("training", "executor", object()),
        ("training", "window", "all"),
        ("training and table", "step_time", 2),
        ("benchmark", "device", "h100"),
        ("benchmark", "convention", "6nd"),
        ("training and model", "lengths", [5, 9]),
        ("table and batch", "step_time", 2),
        ("table", "tp", 2),
        ("table", "pp", 2),
        ("table", "dask", "no-address"),
        ("table", "rated_clock_mhz", 1800),
        ("table", "tokens_per_s", 5),
        ("counters", "seq_len", 128),
        ("counters", "tokens", 5),
        ("counters", "convention", "6nd"),
        ("counters", "peak_tflops", 900),
        ("counters", "sustained_tflops", 600),
        ("counters and speed", "jobs", 2),
        ("counters and speed", "tp", 2),
        ("counters and speed", "columns", "step=a"),
    ],
)
def test_report_refuses_what_its_evidence_has_no_use_for(evidence, kind, keyword, value):
    paths, needed = evidence[kind]
    flopsight.report(*paths, **needed)
    with refusal_of(keyword) as refusal:
        flopsight.report(*paths, **needed, **{keyword: value})
    assert "no option" not in str(refusal.value)


@pytest.mark.parametrize(
    "kind", ["training", "watch", "benchmark", "table", "counters", "counters and speed"]
)
def test_report_takes_defaults_that_are_spelled_out(evidence, kind):
    paths, needed = evidence[kind]
    defaults = dict.fromkeys(options_of(flopsight.report)) | {"packed": False, "lengths": []}
    defaults |= {"pp": "1", "window": "steps", "frozen_layers": 0, "jobs": 1}
    expected = flopsight.report(*paths, **needed).to_dict()
    assert flopsight.report(*paths, **defaults | needed).to_dict() == expected


def test_counters_with_an_inference_speed_use_the_options_of_memory(evidence):
    paths, needed = evidence["counters and speed"]
    decode = {**needed, "phase": "decode", "global_batch": 4}
    in_16_bits = flopsight.report(*paths, **decode)
    in_8_bits = flopsight.report(*paths, **decode, weight_dtype=8)
    assert in_8_bits.mbu == pytest.approx(in_16_bits.mbu / 2)


def test_compare_takes_an_option_that_one_side_uses(evidence):
    (table,), _ = evidence["table"]
    flopsight.compare(TRAINING, table, tokens=50_000, columns="tokens_per_s=tokens_per_s")
    flopsight.compare(flopsight.report(TRAINING), table, tokens=50_000, convention="6nd", **LOG_JOB)


def test_compare_gives_a_step_time_to_the_log_that_lacks_one(evidence, tmp_path):
    (rates,), _ = evidence["table"]
    timed = tmp_path / "timed.csv"
    timed.write_text("step,step_time\n" + "".join(f"{n},1.5\n" for n in range(1, 21)))
    flopsight.compare(timed, rates, step_time=2, **LOG_JOB)
    with refusal_of("step_time"):
        flopsight.compare(timed, timed, step_time=2, **LOG_JOB)


@pytest.mark.parametrize("option", [{"tokens": 5}, {"steps": 3}, {"columns": "step=a"}])
def test_compare_refuses_an_option_that_neither_side_uses(option):
    for before in (TRAINING, flopsight.report(TRAINING)):
        with refusal_of(*option):
            flopsight.compare(before, TRAINING, **option)


def test_benchmarks_are_compared_by_no_convention():
    with refusal_of("convention"):
        flopsight.compare(BENCHMARK, BENCHMARK, convention="6nd")


@pytest.mark.parametrize(
    ("command", "keyword"),
    [
        ("calc --tflops 400 --device h100 --lora-rank 8", "--lora-rank"),
        ("calc --tflops 400 --device h100 --seq-len 8k", "--seq-len"),
        ("calc --tflops 400 --device h100 --tokens 4M", "--tokens"),
        ("calc --params 8B --tflops 400 --device h100 --kv-dtype fp8", "--kv-dtype"),
        ("calc --model gpt2 --tflops 400 --device h100 --phase prefill --context 99", "--context"),
        ("flops --params 8B --batch 8", "--batch"),
        ("flops --params 8B --dtype fp8", "--dtype"),
        ("flops --params 8B --phase prefill --context 99", "--context"),
        ("fp8 --model gpt2 --device h100 --eval-tokens 0", "--eval-tokens"),
        ("watch not-a-url:x --dtype fp8", "--dtype"),
        ("bench memory --seq-len 128", "--seq-len"),
        ("bench matmul --tp 2", "--tp"),
        ("report x --jobs 2 --dask no-address", "--dask"),
    ],
)
def test_the_other_commands_refuse_what_they_would_not_use(cli, command, keyword):
    assert keyword in cli.error(command)


@pytest.mark.parametrize(
    ("kind", "keyword"),
    [
        ("counters", "dtype"),
        ("training", "lengths"),
        ("training", "tokens_per_s"),
        ("watch", "phase"),
    ],
)
def test_a_value_is_parsed_whether_or_not_it_matters(evidence, kind, keyword):
    paths, needed = evidence[kind]
    with pytest.raises(flopsight.InputError, match="banana"):
        flopsight.report(*paths, **needed, **{keyword: "banana"})


def test_a_devices_file_is_read_even_beside_a_given_peak(tmp_path):
    with pytest.raises(flopsight.InputError, match="absent"):
        flopsight.calc(tflops=400, peak_tflops=900, devices_file=tmp_path / "absent.csv")
