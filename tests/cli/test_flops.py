import json

import pytest
from support import tiny

import flopsight
from flopsight.counting.load_config import built_in_configs

SHAPE = "--layers 2 --hidden 32 --heads 4 --kv-heads 2 --ffn 48 --vocab 100"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    return tmp_path / "config.json"


def test_entries_itemise_the_hand_count(cli, config):
    count = cli("flops", config, "--seq-len 10 --batch 3")
    assert (count["params"], count["active_params"]) == (tiny.PARAMS, tiny.PARAMS)
    assert (count["convention"], count["origin"], count["gaps"]) == ("exact", "config", [])
    assert count["model_flops_per_token"] == tiny.exact(10) // 10
    assert sum(entry["flops"] for entry in count["entries"]) == 3 * tiny.exact(10)
    costs = {(entry["component"], entry["pass"]): entry["flops"] for entry in count["entries"]}
    assert costs["attention.k_proj", "weight_grad"] == 30 * 2 * 2 * 32 * 16


def test_a_file_a_folder_a_mapping_and_flags_agree(cli, config):
    for model in ((config,), (config.parent,), ("--model", config), (SHAPE,)):
        assert cli("flops", *model, "--seq-len 10")["model_flops"] == tiny.exact(10)
    assert flopsight.flops(tiny.CONFIG, seq_len=10).model_flops == tiny.exact(10)


def test_a_hub_id_fetches_the_config_alone(cli, config, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or config)
    assert cli("flops example/tiny --seq-len 10")["model_flops"] == tiny.exact(10)
    assert asked == [("example/tiny", "config.json")]


def test_padding_is_no_work_and_packs_do_not_attend_across(cli):
    padded = cli("flops", SHAPE, "--lengths 3 2x5 --seq-len 8")
    packed = cli("flops", SHAPE, "--lengths 3 2x5 --seq-len 8 --packed")
    assert padded["model_flops"] == packed["model_flops"] == tiny.exact(3, 5, 5)
    assert (padded["padded_tokens"], packed["padded_tokens"]) == (24, 16)


def test_prefill_and_decode(cli):
    layers, head, pair = 2 * 2 * 7680, 2 * 3200, tiny.PER_PAIR // 3
    prefill = cli("flops", SHAPE, "--phase prefill --seq-len 4 --context 10")
    assert prefill["model_flops"] == 4 * layers + head + (11 + 12 + 13 + 14) * pair
    everywhere = cli("flops", SHAPE, "--phase prefill --seq-len 4 --all-logits")
    assert everywhere["model_flops"] == 4 * (layers + head) + 10 * pair
    decode = cli("flops", SHAPE, "--phase decode --context 100 --batch 2")
    assert decode["model_flops"] == 2 * (layers + head + 100 * pair)


@pytest.mark.parametrize(
    ("kind", "again"), [("full", 10 * 2 * 2 * 7680 + 55 * 256), ("selective", 55 * 256)]
)
def test_recompute_is_in_the_same_ledger(cli, kind, again):
    count = cli("flops", SHAPE, "--seq-len 10 --recompute", kind)
    assert count["model_flops"] == tiny.exact(10)
    assert sum(e["flops"] for e in count["entries"] if e["pass"] == "recompute") == again
    assert count["hardware_flops_per_token"] == (tiny.exact(10) + again) / 10


def test_components_carry_their_dtype(cli):
    count = cli("flops", SHAPE, "--dtype bf16 --component-dtype mlp=fp8")
    assert {(e["group"] == "mlp", e["dtype"]) for e in count["entries"]} == {
        (True, "fp8"),
        (False, "bf16"),
    }


def test_multi_token_prediction_is_counted_on_request(cli):
    plain, more = cli("flops deepseek-v3"), cli("flops deepseek-v3 --mtp")
    assert "mtp-not-counted" in plain["codes"]
    # One more MoE layer with its attention, a joining projection, and the head again.
    mla = 7168 * 1536 + 1536 * 128 * 192 + 7168 * 576 + 512 * 128 * 256 + 128 * 128 * 7168
    weights = mla + 9 * 3 * 7168 * 2048 + 7168 * 256 + 2 * 7168**2 + 129280 * 7168
    extra = 6 * weights + 245_760 * 4097 // 2
    assert more["model_flops_per_token"] - plain["model_flops_per_token"] == extra


def test_a_vision_tower_is_a_named_gap(cli):
    count = cli("flops gemma-3-27b")
    assert "vision tower" in count["gaps"][0]
    assert "count-has-gaps" in count["codes"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        ("{}", "no model_type"),
        ('{"model_type": "llama", "hidden_size": "big"}', "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": -1}', "num_hidden_layers"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "limit"),
        ('{"model_type": "opt", "num_hidden_layers": 1000000000}', "limit"),
        ('{"model_type": "llama", "num_key_value_heads": 5}', "KV heads"),
        ('{"model_type": "mixtral", "num_experts_per_tok": 9}', "only 8 experts"),
        ('{"model_type": "llamma", "hidden_size": 4096}', "knows the model_type"),
    ],
)
def test_a_broken_config_exits_2(cli, config, content, cause):
    config.write_text(content)
    assert cause in cli.error("flops", config)


def test_a_models_name_stays_text(cli, tmp_path):
    path = tmp_path / "[bold red]x\x1b[2J.json"
    path.write_text(json.dumps(tiny.CONFIG))
    assert cli.text("flops", path).startswith("[bold red]x [2J: ")


def test_no_built_in_model_rests_on_defaults(cli):
    for name in built_in_configs():
        assert "config-defaults" not in cli("flops", name)["codes"], name
