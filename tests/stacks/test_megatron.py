"""The same global batch under each of Megatron's layouts: 12 steps of 8 rows of 32 tokens."""

import json

import pytest
from stacks import conformance

import flopsight

HIDDEN, LAYERS, HEADS, VOCAB = 32, 4, 4, 128
STEPS, ROWS, LENGTH = 12, 8, 32
ATTENTION_WEIGHTS = 4 * HIDDEN**2
MLP_WEIGHTS = 3 * HIDDEN * 64
# Two of four experts of width 48, and the router.
MOE_WEIGHTS = 2 * 3 * HIDDEN * 48 + HIDDEN * 4
# The queries down and up, the keys and values down and up, and the output.
MLA_WEIGHTS = HIDDEN * 24 + 24 * HEADS * 12 + HIDDEN * 20 + 16 * HEADS * 20 + HEADS * 12 * HIDDEN
DOCUMENTS = (4, 8, 20)


def flops(weights=ATTENTION_WEIGHTS + MLP_WEIGHTS, lengths=(LENGTH,), head_dim=8):
    """6 for each weight that a token meets, and 12 for each causal pair and channel."""
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    dense = 6 * sum(lengths) * (LAYERS * weights + HIDDEN * VOCAB)
    return STEPS * ROWS * (dense + 12 * LAYERS * HEADS * head_dim * pairs)


# The first two matrices of each MLP get no gradient.
FROZEN = flops() - STEPS * ROWS * LENGTH * LAYERS * 2 * (2 * HIDDEN * 64)
ONE_STAGE_FROZEN = (FROZEN + flops()) / 2
# Three of the four layers see 8 keys, which hides a triangle of side 24.
THREE_WINDOWS = flops() - STEPS * ROWS * 12 * 3 * HIDDEN * (24 * 25 // 2)
# Its head gives one value for each token.
CRITIC = flops() - 6 * STEPS * ROWS * LENGTH * HIDDEN * (VOCAB - 1)
CASES = {
    "dp": ({"dp": 2}, flops()),
    "tp": ({"tp": 2}, flops()),
    "pp": ({"pp": 2}, flops()),
    "virtual": ({"pp": 2}, flops()),
    "cp": ({"cp": 2}, flops()),
    "moe_shared": ({"dp": 2}, flops(ATTENTION_WEIGHTS + MOE_WEIGHTS + 3 * HIDDEN * 40 + HIDDEN)),
    "window_tp": ({"tp": 2}, THREE_WINDOWS),
    "moe_ep": ({"dp": 2, "ep": 2}, flops(ATTENTION_WEIGHTS + MOE_WEIGHTS)),
    "mla": ({"dp": 2}, flops(MLA_WEIGHTS + MLP_WEIGHTS, head_dim=12)),
    "packed": ({"dp": 2}, flops(lengths=DOCUMENTS)),
    "packed_pp": ({"pp": 2}, flops(lengths=DOCUMENTS)),
    "packed_cp": ({"cp": 2}, flops(lengths=DOCUMENTS)),
    "frozen": ({"dp": 2}, FROZEN),
    "frozen_tp": ({"tp": 2}, FROZEN),
    "frozen_pp": ({"pp": 2}, FROZEN),
    "frozen_early_pp": ({"pp": 2}, ONE_STAGE_FROZEN),
    "frozen_late_pp": ({"pp": 2}, ONE_STAGE_FROZEN),
    "critic_pp": ({"pp": 2}, CRITIC),
    "pair": ({"dp": 2}, flops() + CRITIC),
    "pair_pp": ({"pp": 2}, flops() + CRITIC),
    "pair_virtual": ({"pp": 2}, flops() + CRITIC),
    "own_tp": ({"tp": 2}, flops()),
    "padded_pp": ({"pp": 2}, flops(lengths=[20])),
}
REFUSED = {"overlap": "overlap_moe_expert_parallel_comm", "hybrid": "hybrid_context_parallel"}
OTHERS = ("pair_delayed", "pair_packed")
if conformance.RANKS == 1:
    CASES = {name: ({}, count) for name, (degrees, count) in CASES.items() if degrees == {"dp": 2}}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    script = conformance.SCRIPTS / "train_megatron.py"
    conformance.run(
        [*conformance.ALL_RANKS, script, folder, *CASES, *REFUSED, *OTHERS],
        folder,
        TORCHDYNAMO_DISABLE="1",
    )
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_count_is_the_same_under_every_layout(out, case):
    degrees, expected_flops = CASES[case]
    report = flopsight.report(out / case)
    assert report.layout == dict.fromkeys(("dp", "tp", "pp", "cp", "ep"), 1) | degrees
    row_tokens = 20 if "padded" in case else LENGTH
    assert (report.total_steps, report.total_tokens) == (STEPS, STEPS * ROWS * row_tokens)
    assert report.total_model_flops == pytest.approx(expected_flops, rel=1e-6)
    assert report.mfu is not None
    codes = conformance.finding_codes(report.to_dict())
    assert not codes & {*conformance.FALSE_FINDINGS, "outside-wait"}


def test_a_critic_that_begins_to_train_after_four_steps_is_counted(out):
    expected = flops() + CRITIC * (STEPS - 4) / STEPS
    assert flopsight.report(out / "pair_delayed").total_model_flops == pytest.approx(expected)


def test_attention_that_neither_a_config_nor_an_operator_prices_is_a_gap(out):
    report = flopsight.report(out / "pair_packed")
    assert (report.mfu, report.mfu_range[1]) == (None, None)
    assert ["attention" in gap for gap in report.gaps] == [True]


def test_the_parameters_are_those_of_the_whole_model(out):
    # Each LayerNorm has a weight and a bias.
    norms = (2 * LAYERS + 1) * 2 * HIDDEN
    params = LAYERS * (ATTENTION_WEIGHTS + MLP_WEIGHTS) + 2 * VOCAB * HIDDEN + norms
    for case in CASES.keys() & {"dp", "window_tp", "pp", "frozen_tp"}:
        assert flopsight.report(out / case).params == params, case


@pytest.mark.parametrize(("case", "setting"), REFUSED.items())
def test_a_schedule_that_cannot_be_measured_is_named_and_gets_no_figure(out, case, setting):
    (warning,) = json.loads((out / f"{case}.0.json").read_text())["warnings"]
    assert f"{setting} cannot be measured" in warning
    assert not (out / case).exists()


@pytest.mark.parametrize("case", [*CASES, *REFUSED])
def test_the_losses_are_unchanged(out, case):
    losses = json.loads((out / f"{case}.{conformance.RANKS - 1}.json").read_text())
    assert len(losses["metered"]) >= STEPS
    assert losses["metered"] == losses["unmetered"]
