"""The callbacks, inside the real Trainer and the real Lightning."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import tiny

import flopsight

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = tiny.batch(5, 9)
ROWS = [{name: part[row] for name, part in BATCH.items()} for row in (0, 1)]
ONE = tiny.exact(5, 9)


def trainer(folder, callback, **changes):
    import transformers

    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 8,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "tensorboard",
    }

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(str(folder), **arguments | changes)
    return InOrder(
        tiny.model(), arguments, train_dataset=ROWS * 16, eval_dataset=ROWS, callbacks=[callback]
    )


def test_hugging_face(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from flopsight.integrations.huggingface import MFUCallback

    callback = MFUCallback(tmp_path / "record", peak_tflops=1)
    first = trainer(tmp_path, callback)
    first.train()
    report = callback.report()
    assert (report.total_steps, report.total_tokens) == (8, 16 * 14)
    assert report.total_model_flops == 16 * ONE
    assert {"evaluation", "checkpoint"} <= {part.name for part in report.lost_time}

    rows = [row for row in first.state.log_history if "loss" in row]
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    for row in rows:
        assert row["mfu"] == pytest.approx(row["tokens_per_s"] * ONE / 14 / 1e12)
    (events,) = tmp_path.rglob("events.out.*")
    logged = EventAccumulator(str(events)).Reload().Scalars("train/mfu")
    assert [event.value for event in logged] == pytest.approx([row["mfu"] for row in rows])

    trainer(tmp_path, callback, max_steps=10).train(resume_from_checkpoint=True)
    whole = flopsight.report(tmp_path / "record")
    assert (whole.attempts, whole.total_steps, whole.total_model_flops) == (2, 10, 20 * ONE)


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(ranks, tmp_path):
    script = Path(__file__).parents[1] / "jobs/lit.py"
    command = [sys.executable, script, str(ranks)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    report = flopsight.report(tmp_path / "record")
    assert (report.total_steps, report.world_size) == (8, ranks)
    assert report.total_model_flops == 16 * ONE * ranks
    assert {"evaluation", "checkpoint"} <= {part.name for part in report.lost_time}
    (path,) = tmp_path.rglob("metrics.csv")
    rows = [row for row in csv.DictReader(path.read_text().splitlines()) if row["mfu"]]
    assert [row["step"] for row in rows] == ["1", "3", "5", "7"]
    for row in rows:
        expected = float(row["tokens_per_s"]) * ONE / 14 / 1e12 / ranks
        assert float(row["mfu"]) == pytest.approx(expected, rel=1e-5)
