"""Signs that a log only quotes, in a sample or in source code, say nothing of its job."""

import json
import random

import pytest
from pytest import approx
from support import fake_logs
from support.fake_logs import ATTENTION, JOB, LENGTH, WEIGHTS, mfu, printed, save

from flopsight.sources.logs.quotes import without_quotes

PEFT = "trainable params: 20,971,520 || all params: 8,051,232,768 || trainable%: 0.2605"
# Frozen weights cost 4 FLOPs, and adapters 6.
LORA = 4 * WEIGHTS + 6 * 20_971_520 + ATTENTION * (LENGTH + 1) // 2
SIGNS = [
    PEFT,
    "LoraConfig(r=8)",
    "use_peft=True",
    "DPOConfig(beta=0.1)",
    "mixed_precision: fp8",
    "Swapped to Float8Linear layers",
    "gradient_checkpointing=True",
]
# Forms whose end is marked.
QUOTES = [
    "INFO - Sample 7 of the training set: {'text': 'See\\n%s\\nabove.', 'id': 3}.",
    json.dumps({"messages": [{"role": "user", "content": "It's this: %s"}]}),
    "{'prompts': ['Hello', '%s']}",
    "Prompt: Explain %s\n[INFO|trainer.py:1] >> Loaded",
    "inputs:\nExplain this.\n%s\nlabel_ids:\n[1, 2]",
    "(Runner pid=7) [response] Sure.\n(Runner pid=7) %s\n(Runner pid=7) [ground_truth] 4",
    "<|im_start|>user\n%s\nWhat now<|im_end|>",
    "```python\n%s\n```",
    'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    g(\n      %s\nOSError: 5',
    '[rank0]:   File "a.py", line 3, in <module>\n[rank0]:     %s\n[rank0]: OSError: 5',
    "/x/a.py:12: FutureWarning: old\n  %s",
    "/x/a.py:12: UserWarning: consider %s",
]
# Forms that could as well be followed by the job's own line.
OPEN_QUOTES = [
    "Completion:\nHere it is.\n%s",
    "2026-03-02 09:00:00 - INFO - First training example: Notes\n\n%s",
    "*** Example ***\n%s",
    "│ Prompt   │ Completion │ Reward │\n│ %s │ Yes │ 0.5 │",
    "{'code': 'first line\\n%s'}",
    "Decoded text: %s",
    "How do I get %s in a run?",
    "ValueError: expected %s",
    "The script then prints:\n\n%s",
    "Here is the output of the job:\n%s\nThanks.",
    "%s\n\nIs that share too small?",
    "What does this line mean?\n%s",
]


@pytest.fixture
def report(cli, tmp_path):
    def read(header, options=""):
        path = save(tmp_path, header + "\n" + printed(fake_logs.trainer))
        return cli("report", path, JOB, options)

    return read


@pytest.mark.parametrize("quote", QUOTES)
def test_quoted_signs_change_nothing(quote, report):
    assert report("\n".join(quote % sign for sign in SIGNS)) == report("")


@pytest.mark.parametrize("quote", QUOTES)
def test_the_jobs_own_sign_counts_after_a_quote(quote, report):
    assert report(f"{quote % 'use_peft=False'}\n{PEFT}")["mfu"] == approx(mfu(2.5, LORA), rel=0.003)


@pytest.mark.parametrize("quote", OPEN_QUOTES)
def test_adapters_that_may_be_quoted_give_a_range(quote, report):
    read = report(quote % PEFT)
    assert read["mfu"] is None
    assert read["mfu_range"] == approx([mfu(2.5, LORA), mfu(2.5)], rel=0.003)


@pytest.mark.parametrize(
    ("sign", "low", "high", "option"),
    [
        ("Then wrap it with LoraConfig(r=8) as usual.", LORA, 1, "--frozen-layers 0"),
        ("Prompt:\nmixed_precision: fp8", 0.5, 1, "--dtype bf16"),
        ("Prompt:\nGRPOConfig(beta=0.1)", 1, None, "--plain-steps"),
        ("args = DPOConfig(\n    stage='dpo',\n)", 1, None, "--plain-steps"),
    ],
)
def test_an_option_settles_a_doubt(sign, low, high, option, report):
    read_low, read_high = report(sign)["mfu_range"]
    assert read_low == approx(mfu(2.5, LORA) if low == LORA else low * mfu(2.5), rel=0.003)
    assert read_high == (high and approx(mfu(2.5)))
    assert report(sign, option)["mfu"] == approx(mfu(2.5))


def test_recompute_that_may_be_quoted_is_unknown(report):
    read = report("Prompt:\ngradient_checkpointing=True")
    assert (read["mfu"], read["recompute"]) == (approx(mfu(2.5)), "unknown")


def test_the_trainers_own_count_settles_a_doubt(report):
    own = "***** Running training *****\n  Number of trainable parameters = 8,030,261,248"
    assert report(f"Prompt:\n{PEFT}\n{own}")["mfu"] == approx(mfu(2.5))


@pytest.mark.parametrize(
    "before",
    [
        "labels:\nThe answer.\n[INFO|2026-03-02 09:00:00] llamafactory.model.loader:143 >> ",
        "Running with the following settings:\n",
        "Starting run:\n",
        "Number of examples: 1000\noutput: /data/run-1\n  prompt: Answer the question\n",
        "Namespace(prompt='Say a few words', seed=1)\n",
        "Model after wrapping:\n",
        "The following values had defaults used instead:\n\t`--num_machines` was set to `1`\n",
        'added: AddedToken("<|im_start|>", special=True)\n',
        "/x/a.py:12: FutureWarning: old\n  warn(\n  ",
    ],
)
def test_what_is_no_sample_hides_no_sign(before, report):
    assert report(before + PEFT)["mfu"] == approx(mfu(2.5, LORA), rel=0.003)


def test_a_json_loggers_message_is_the_jobs_own(report):
    assert report(json.dumps({"message": PEFT}))["mfu"] == approx(mfu(2.5, LORA), rel=0.003)


def test_metrics_in_a_sample_show_no_objective(cli, tmp_path):
    sample = "Completion: {'loss': 0.5, 'rewards/chosen': 0.1}\n"
    path = save(tmp_path, printed(fake_logs.trainer_bar, times=[5] * 30) + "\n" + sample)
    assert cli("report", path, JOB, "--global-batch 16")["mfu"] == approx(mfu(5))


def test_any_text_is_split_and_a_loggers_line_is_kept():
    draw = random.Random(0)
    pieces = [*QUOTES, *OPEN_QUOTES, "```", "'", '"', "\\", "\n", "\n", " ", "x = f("]
    for _ in range(300):
        noise = "".join(draw.choice(pieces)[: draw.randrange(1, 99)] for _ in range(8))
        sure, possible = without_quotes(f"{noise}\nINFO {PEFT}")
        assert sure.endswith(PEFT)
        assert possible.endswith(PEFT)
