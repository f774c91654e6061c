import csv
import re
from pathlib import Path

import pytest
from pytest import approx

import flopsight
from flopsight.analysis import peers

QWEN = "calc --model qwen3-30b-a3b --seq-len 4k --device h100 --dtype fp8 -n 16 --tokens-per-s"
RULES = {"all+full": "palm", "all+none": "6nd", "matmul+full": "unmasked", "matmul+causal": "exact"}


def shipped():
    with peers.DATA.open(encoding="utf-8") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def test_every_usable_run_gives_its_published_figure_by_its_own_rule(reference):
    with (reference / "runs.csv").open() as file:
        published = [run for run in csv.DictReader(file) if not run["id"].startswith("hagemann")]
    rows = shipped()
    for run in published:
        row = rows[run["id"]]
        assert row["unverified"] == run["unverified_cells"]
        if row["use"] == "usable":
            assert run["reproduces"] in ("yes", "rounding")
            flops = peers.flops_per_token(row, RULES.get(run["convention"], "exact"))
            rate = flops * float(row["tokens_per_s"]) / int(row["devices"]) / 1e12
            figure = float(run["recomputed_mfu"]) * float(run["peak_tflops_used"])
            assert rate == approx(figure, rel=0.01), run["id"]


@pytest.mark.parametrize("convention", ["exact", "6nd", "torchtitan"])
def test_a_peer_is_counted_as_the_users_run_is(convention, cli):
    """PaLM's own run, and the paper's: 46.2% with attention, and 45.7% without."""
    shape = "--layers 118 --hidden 18432 --heads 48 --kv-heads 1 --head-dim 256 --ffn 73728"
    job = "--vocab 256000 --tied --seq-len 2048 --tokens-per-s 238300 -n 6144 --device tpu-v4"
    report = cli("calc", shape, job, "--convention", convention)
    (peer,) = report["peers"]
    assert (peer["mfu"], peer["source"][:16]) == (approx(report["mfu"]), "arXiv:2204.02311")
    assert peer["mfu"] == approx(
        {"6nd": 0.457, "torchtitan": 0.462}.get(convention, 0.46), abs=1e-3
    )


@pytest.mark.parametrize(("factor", "side"), [(0.5, "below"), (1, "within"), (2, "above")])
def test_an_moe_is_set_among_its_peers(factor, side, cli):
    found = cli(QWEN, 100_000)["peers"]
    assert {(peer["device"], peer["dtype"]) for peer in found} == {("h100-sxm", "fp8")}
    rate = next(
        p["tokens_per_s"] / p["num_devices"] for p in found if p["model"] == "Qwen3-30B-A3B"
    )
    report = cli(QWEN, rate * 16 * factor)
    assert report["peer_verdict"]["status"] == f"{side}-peers"
    assert (f"{side}-peers" in report["codes"]) == (side != "within")


def test_long_context_has_long_peers(cli):
    report = cli("calc --model llama-3.1-8b --seq-len 32k --tokens-per-s 16000 -n 8 --device a100")
    assert report["peer_verdict"]["status"].endswith("-peers")
    assert all(16384 <= peer["seq_len"] <= 65536 for peer in report["peers"])


@pytest.mark.parametrize("job", ["--device mi300x", "--device h100 --seq-len 128k"])
def test_with_no_near_peer_it_says_so(job, cli):
    report = cli("calc --model mixtral-8x7b --seq-len 4k --tokens-per-s 500", job)
    assert (report["peers"], report["peer_verdict"]["status"]) == ([], "not-judged")
    assert "No published run is comparable" in report["peer_verdict"]["message"]


def test_only_sound_rows_are_evidence_and_doubts_are_shown(cli):
    job = "calc --params 14B --seq-len 2048 --tokens-per-s 120k -n 64 --device a100"
    report, rows = cli(job), shipped()
    assert {rows[peer["id"]]["use"] for peer in report["peers"]} == {"usable"}
    assert report["band_verdict"]["status"] == "within-band"
    assert any(peer["unverified"] for peer in report["peers"])
    assert "unverified: seq_len" in cli.text(job, "--verbose")
    assert "published peers" not in cli.text(job)


def test_data_under_a_restrictive_licence_does_not_ship():
    """The first sweep is CC BY-NC-SA, and the licence of the second is not known."""
    text = peers.DATA.read_text(encoding="utf-8").lower()
    assert not re.search("hagemann|aleph-alpha|ultra-?scale", text)


def test_every_repository_and_paper_that_is_a_source_is_credited():
    notice = (Path(__file__).parents[2] / "NOTICE").read_text()
    sources = [row["source"] for row in shipped().values()]
    sources += [device.source for device in flopsight.list_devices().devices]
    names = set(re.findall(r"[\w-]+/[\w.-]+(?=@)|arXiv:\d+\.\d+", " ".join(sources)))
    assert len(names) > 20
    assert not [name for name in names if name not in notice]


def test_the_bands_hold_the_better_half_of_the_runs_that_ship():
    """Large dense 16-bit runs, by 6nd: the upper quartile and the best are inside the band."""
    for family, peak, low, high in (("a100", 312e12, 0.5, 0.6), ("h100", 989.4e12, 0.35, 0.45)):
        mfus = sorted(
            6 * float(row["params"]) * float(row["tokens_per_s"]) / int(row["devices"]) / peak
            for row in shipped().values()
            if row["use"] == "usable"
            and row["device"].startswith(family)
            and row["dtype"] != "fp8"
            and float(row["params"]) == float(row["active_params"]) > 6e9
            and int(row["seq_len"]) <= 8192
        )
        assert low <= mfus[len(mfus) * 3 // 4] <= mfus[-1] <= high


def test_the_moe_runs_on_h100_give_their_published_tflops():
    rows = [row for key, row in shipped().items() if key.startswith(("moezoo", "mcore"))]
    assert len(rows) == 6
    for row in rows:
        flops = peers.flops_per_token(row, "unmasked" if row["id"] == "mcore-001" else "exact")
        rate = flops * float(row["tokens_per_s"]) / int(row["devices"]) / 1e12
        assert rate == approx(float(row["reported_tflops"]), rel=0.01), row["id"]


@pytest.mark.parametrize("seq_len", ["2k", "4k", "8k"])
def test_mixtral_in_bf16_on_h100_is_judged(seq_len, cli):
    """Megatron-Core publishes 468 TFLOP/s for this model."""
    job = f"calc --model mixtral-8x7b --seq-len {seq_len} --device h100 -n 16 --tflops"
    assert cli(job, 130)["peer_verdict"]["status"] == "below-peers"
    assert cli(job, 440)["peer_verdict"]["status"] == "within-peers"


@pytest.mark.parametrize("model", ["--model llama-2-7b --seq-len 4k", "--params 6.74B"])
def test_a_run_as_fast_as_its_peers_is_not_told_to_look_for_a_fault(model, cli):
    """fms-fsdp published 3,700 tokens/s for each A100, which is 47.9% by 6nd."""
    job = f"calc {model} --device a100 -n 8 --tokens-per-s"
    assert "below-band" not in cli(job, 8 * 3700)["codes"]
    assert "holding it back" not in cli.text(job, 8 * 3700)
    assert "below-band" in cli(job, 8 * 3000)["codes"]
