"""examples/grpo.py, with its real pretrained model, under `flopsight run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from stacks import conformance
from stacks.formulas import Decoder

pytest.importorskip("trl")

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 3
# From the model's config.json: 9 query heads and 3 key heads of 64, and a gated MLP of 1,536.
SMOLLM2 = Decoder(
    layers=30, hidden=576, key_width=192, mlp_weights=3 * 576 * 1536, vocabulary=49152
)
DOWNLOAD = f"""
from huggingface_hub import hf_hub_download

hf_hub_download("{MODEL}", "model.safetensors")
"""


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The report of one run, and the hand count of each of its components."""
    folder = tmp_path_factory.mktemp("example")
    online = conformance.environment(folder) | {"HF_HUB_OFFLINE": "0"}
    download = subprocess.run(
        [sys.executable, "-c", DOWNLOAD], env=online, capture_output=True, text=True
    )
    if download.returncode != 0:
        pytest.skip(f"cannot fetch {MODEL}: {download.stderr.strip().splitlines()[-1]}")

    script = [conformance.SCRIPTS / "grpo_example_sizes.py", "sizes.json", EXAMPLE]
    command = [*conformance.METER, "--", sys.executable, *script, "--steps", str(STEPS)]
    printed = conformance.run(command, folder, HF_HUB_OFFLINE="0")
    forward = generation = 0
    for batch in json.loads((folder / "sizes.json").read_text()):
        forward += SMOLLM2.forward_flops(batch["lengths"], batch["shifted"])
        generation += SMOLLM2.generation_flops(batch["lengths"], batch["labelled"])
    hand_count = {
        ("LlamaForCausalLM", "trained"): 3 * forward,
        ("LlamaForCausalLM", "generation"): generation,
        ("LlamaForCausalLM 2", "frozen"): forward,
    }
    return json.loads(printed.splitlines()[-1]), hand_count


def test_example_knows_nothing_of_the_meter():
    assert "flopsight" not in EXAMPLE.read_text()
    assert MODEL in EXAMPLE.read_text()


def test_policy_generation_and_reference_have_their_flops(example):
    report, hand_count = example
    conformance.assert_total(report, sum(hand_count.values()))
    conformance.assert_component_flops(report, hand_count)


def test_policy_generation_and_reference_have_their_shares(example):
    report, hand_count = example
    shares = {}
    for each in report["components"]:
        shares[each["name"], each["role"]] = each["model_flops"] / report["total_model_flops"]
    expected = {key: flops / sum(hand_count.values()) for key, flops in hand_count.items()}
    assert shares == pytest.approx(expected, rel=conformance.TOLERANCE)


def test_report_has_no_false_finding(example):
    report, _ = example
    assert report["total_steps"] == STEPS
    assert not conformance.finding_codes(report) & conformance.FALSE_FINDINGS
