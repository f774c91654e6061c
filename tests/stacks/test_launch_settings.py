"""The settings that `plan` prints, as each framework's own config takes them."""

import json
import sys

from stacks import conformance

import flopsight

DENSE = {"model": "llama-3.1-70b", "device": "h100", "num_devices": 128, "global_batch": 256}
MOE = {"model": "mixtral-8x7b", "device": "b200", "num_devices": 16, "global_batch": 256}


def read_back(framework, plans, folder, **variables):
    """What the framework makes of each plan's settings."""
    settings = [plan.flags[framework] for plan in plans]
    (folder / "settings.json").write_text(json.dumps(settings))
    script = conformance.SCRIPTS / "read_launch_settings.py"
    conformance.run([sys.executable, script, framework, folder], folder, **variables)
    return json.loads((folder / "read.json").read_text())


def test_torchtitan_makes_the_planned_chunks(tmp_path):
    pipelines = [(8, 5), (4, 7), (16, 2), (2, 3), (4, 1)]
    plans = [
        flopsight.plan(**DENSE, framework="torchtitan", pp=pp, vpp=vpp) for pp, vpp in pipelines
    ]
    read = read_back("torchtitan", plans, tmp_path, PYTHONPATH=conformance.WITH_GPU_LIBRARIES)
    for (pp, vpp), chunks in zip(pipelines, read, strict=True):
        assert len(chunks) == pp * vpp
        layers = [f"layers.{index}" for index in range(80)]
        assert [name for chunk in chunks for name in chunk] == [
            "tok_embeddings",
            *layers,
            "norm",
            "lm_head",
        ]


def test_megatron_accepts_the_planned_layout(tmp_path):
    plans = [
        flopsight.plan(**DENSE, pp=8, vpp=5),
        flopsight.plan(**DENSE, pp=4, vpp=7, recompute="layers"),
        flopsight.plan(**MOE, ep=8, dtype="fp8", recompute="modules"),
    ]
    for plan, read in zip(plans, read_back("megatron-lm", plans, tmp_path), strict=True):
        best = plan.layouts[0]
        assert read == {"tp": best.tp, "pp": best.pp, "vpp": best.vpp, "ep": best.ep}


def test_deepspeed_finds_the_planned_batch(tmp_path):
    job = {"model": "gpt2", "device": "a100", "num_devices": 1, "global_batch": 64}
    plans = [flopsight.plan(**job, framework="deepspeed", zero=2, micro_batch=4)]
    assert read_back("deepspeed", plans, tmp_path) == [{"zero": 2, "micro_batch": 4, "passes": 16}]
