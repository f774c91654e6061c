"""The trainer of sentence-transformers under `flopsight run`, against a hand count."""

import pytest
from stacks import conformance
from stacks.conformance import assert_total, each_job
from stacks.formulas import attention_flops

pytest.importorskip("sentence_transformers")

SCRIPT = "train_embeddings.py"
JOBS = ["ranking-plain", "ranking_long-plain", "cached-plain", "ranking-aot_eager"]
JOBS += ["matryoshka-plain", "sparse-plain"]
LAYERS, HIDDEN, FFN, PAIRS = 2, 32, 96, 6


def hand_count(job):
    """BERT on each text, and in each step the similarity of every question to every answer.

    The cached loss embeds every text without gradients before it embeds it again with them. The
    Matryoshka loss compares three widths, and a sparse encoder has a head over its vocabulary.
    """
    lengths = job.metered["lengths"]
    matmuls = 2 * sum(lengths) * (4 * HIDDEN**2 + 2 * HIDDEN * FFN)
    attention = attention_flops(sum(length**2 for length in lengths), HIDDEN)
    encoder = LAYERS * (matmuls + attention)
    name, compared_width = "SentenceTransformer", HIDDEN
    if job.case == "matryoshka":
        compared_width = 32 + 16 + 8
    elif job.case == "sparse":
        name, compared_width = "SparseEncoder", job.metered["vocabulary"]
        encoder += 2 * sum(lengths) * HIDDEN * (HIDDEN + compared_width)
    similarities = len(job.metered["losses"]) * 2 * PAIRS * PAIRS * compared_width
    flops = {(name, "trained"): 3 * (encoder + similarities)}
    if job.case == "cached":
        flops["SentenceTransformer", "frozen"] = encoder
    return flops


@each_job(*JOBS)
def test_total(job):
    assert_total(job.report(), sum(hand_count(job).values()))


@each_job(*JOBS)
def test_each_text_adds_its_tokens_once(job):
    assert job.report()["total_tokens"] == sum(job.metered["lengths"])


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
