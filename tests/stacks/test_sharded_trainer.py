"""ZeRO and FSDP under the Trainer and Accelerate, on two ranks, through their own launchers.

Each job takes 12 steps of two padded micro-batches, and evaluates and saves after every sixth.
"""

import json
import socket
import sys

import pytest
from stacks import conformance, formulas

import flopsight

STEPS, HIDDEN, KEY_WIDTH, LORA_RANK = 12, 64, 32, 8
# One epoch: 12 steps of 2 micro-batches of 2 rows, on 2 ranks.
LENGTHS = [9 + 7 * row % 24 for row in range(STEPS * 2 * 2 * 2)]
TOKENS = sum(LENGTHS)

# The forward FLOPs of the epoch.
MODEL = formulas.tiny_llama(HIDDEN)
LAYER_ATTENTION = formulas.attention_flops(sum(map(formulas.causal_pairs, LENGTHS)), HIDDEN)
ATTENTION = MODEL.layers * LAYER_ATTENTION
DENSE = MODEL.forward_flops(LENGTHS) - ATTENTION
# The queries and the values each have an adapter, down to its rank and up to their own width.
ADAPTERS = MODEL.layers * 2 * TOKENS * LORA_RANK * (2 * HIDDEN + HIDDEN + KEY_WIDTH)

FULL = 3 * (DENSE + ATTENTION)
# A frozen matrix has no gradient of its own. Checkpointing gives the first layer's input one.
LORA_WITH_RECOMPUTE = 2 * DENSE + 3 * (ATTENTION + ADAPTERS)
# Without it, the first layer's keys need no gradient, nor the inputs of q, k, v and the adapters.
UNNEEDED = 2 * TOKENS * HIDDEN * (HIDDEN + 2 * KEY_WIDTH + 2 * LORA_RANK) + LAYER_ATTENTION // 2
LORA = LORA_WITH_RECOMPUTE - UNNEEDED

# Each loop meets each sharding, and each sharding runs with and without LoRA and checkpointing.
TRAINER_CASES = {
    "trainer-zero1-lora": LORA,
    "trainer-zero2-recompute": FULL,
    "trainer-zero3-lora-recompute": LORA_WITH_RECOMPUTE,
    "trainer-fsdp1-lora-recompute": LORA_WITH_RECOMPUTE,
    "trainer-fsdp2-recompute": FULL,
}
ACCELERATE_CASES = {
    "accelerate-zero1-recompute": FULL,
    "accelerate-zero2-lora": LORA,
    "accelerate-zero3": FULL,
    "accelerate-fsdp1": FULL,
    "accelerate-fsdp2-lora": LORA,
}
FLOPS = TRAINER_CASES | ACCELERATE_CASES
SCRIPT = conformance.SCRIPTS / "train_sharded_trainer.py"
VARIABLES = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def accelerate_launch():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    return [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", *options]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for loop, launcher, cases in (
        ("trainer", conformance.TWO_RANKS, TRAINER_CASES),
        ("accelerate", accelerate_launch(), ACCELERATE_CASES),
    ):
        command = [*conformance.METER, "--out", loop, "--", *launcher, SCRIPT, "metered", *cases]
        conformance.run(command, folder, **VARIABLES)
    conformance.run([*conformance.TWO_RANKS, SCRIPT, "unmetered", *FLOPS], folder, **VARIABLES)
    return folder


def report_of(folder, case):
    """Each case is an attempt of its launch's run."""
    loop = case.partition("-")[0]
    attempt = [name for name in FLOPS if name.startswith(loop)].index(case) + 1
    return flopsight.report(*(folder / loop).glob(f"run-0001/attempt-{attempt}.*.jsonl"))


@pytest.mark.parametrize("case", FLOPS)
def test_the_count_is_that_of_the_whole_model_on_the_real_tokens(folder, case):
    report = report_of(folder, case)
    assert (report.total_steps, report.total_tokens) == (STEPS, TOKENS)
    assert report.total_model_flops == FLOPS[case]
    assert report.layout["dp"] == 2
    assert (report.hfu > report.mfu * 1.1) == ("recompute" in case)


@pytest.mark.parametrize("case", FLOPS)
def test_the_pauses_are_set_aside_and_no_finding_is_false(folder, case):
    report = report_of(folder, case)
    assert {"evaluation", "checkpoint"} <= {part.name for part in report.lost_time}
    false_findings = conformance.FALSE_FINDINGS - {"evaluation-time"} | {"unfinished"}
    assert not conformance.finding_codes(report.to_dict()) & false_findings


@pytest.mark.parametrize("case", FLOPS)
def test_the_job_is_sharded_and_its_losses_are_unchanged(folder, case):
    for name in ("rank-0.json", "rank-1.json"):
        metered = json.loads((folder / "metered" / case / name).read_text())
        assert (metered["sharding"], len(metered["losses"])) == (case.split("-")[1], STEPS)
        assert metered == json.loads((folder / "unmetered" / case / name).read_text())
