"""verl's Ulysses under `flopsight run`: a policy and its reference, on rows that ranks share."""

import json

import pytest
from stacks import conformance

HIDDEN, LAYERS, VOCAB, STEPS = 32, 2, 100, 8
DOCUMENTS = [length for step in range(STEPS) for length in (4 + 2 * step, 30, 6)]
WEIGHTS = LAYERS * (4 * HIDDEN**2 + 3 * HIDDEN * 48) + HIDDEN * VOCAB
PAIRS = sum(length * (length + 1) // 2 for length in DOCUMENTS)
FORWARD = 2 * WEIGHTS * sum(DOCUMENTS) + 4 * LAYERS * HIDDEN * PAIRS


def test_each_document_is_counted_once_at_its_whole_length(tmp_path):
    job = [*conformance.TWO_RANKS, conformance.SCRIPTS / "train_verl.py", "losses.json"]
    command = [*conformance.METER, "--", *job]
    printed = conformance.run(command, tmp_path, PYTHONPATH=conformance.WITH_GPU_LIBRARIES)
    report = json.loads(printed.splitlines()[-1])

    assert (report["layout"]["dp"], report["layout"]["cp"]) == (1, 2)
    assert (report["total_steps"], report["total_tokens"]) == (STEPS, sum(DOCUMENTS))
    flops = {each["role"]: each["model_flops"] for each in report["components"]}
    assert flops == pytest.approx({"trained": 3 * FORWARD, "frozen": FORWARD}, rel=1e-6)
    assert not conformance.finding_codes(report) & conformance.FALSE_FINDINGS
    assert len(json.loads((tmp_path / "losses.json").read_text())) == STEPS
