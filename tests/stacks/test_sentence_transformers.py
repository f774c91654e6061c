"""The trainer of sentence-transformers under `flopsight run`, against a hand count."""

import pytest
from stacks import conformance
from stacks.conformance import assert_total, each_job
from stacks.formulas import attention_flops

pytest.importorskip("sentence_transformers")

SCRIPT = "train_embeddings.py"
JOBS = ["ranking-plain", "ranking_long-plain", "cached-plain", "ranking-aot_eager"]
LAYERS, HIDDEN, FFN, PAIRS = 2, 32, 96, 6


def hand_count(job):
    """BERT on each text, and in each step the similarity of every question to every answer.

    The cached loss embeds every text without gradients before it embeds it again with them.
    """
    lengths = job.metered["lengths"]
    matmuls = 2 * sum(lengths) * (4 * HIDDEN**2 + 2 * HIDDEN * FFN)
    attention = attention_flops(sum(length**2 for length in lengths), HIDDEN)
    encoder = LAYERS * (matmuls + attention)
    similarities = len(job.metered["losses"]) * 2 * PAIRS * PAIRS * HIDDEN
    flops = {("SentenceTransformer", "trained"): 3 * (encoder + similarities)}
    if job.case == "cached":
        flops["SentenceTransformer", "frozen"] = encoder
    return flops


@each_job(*JOBS)
def test_total(job):
    assert_total(job.report(), sum(hand_count(job).values()))


@each_job(*JOBS)
def test_component_flops(job):
    conformance.assert_component_flops(job.report(), hand_count(job))


@each_job(*JOBS)
def test_component_names(job):
    conformance.assert_component_names(job.report(), hand_count(job))


@each_job(*JOBS)
def test_job_is_undisturbed(job):
    conformance.assert_undisturbed(job)


@each_job(*JOBS)
def test_report_is_sound(job):
    conformance.assert_sound(job)
