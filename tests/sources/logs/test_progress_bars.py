"""The Trainer's progress bar as a source of steps. Real bars are drawn on a clock that is set."""

import io
import random
import types

import pytest
import tqdm.std
from pytest import approx
from support import tiny
from support.fake_logs import (
    BATCH,
    JOB,
    TOKENS,
    bar_frame,
    megatron,
    megatron_header,
    mfu,
    printed,
    save,
)

SIZED = f"{JOB} --global-batch {BATCH}"
MONITOR_PERIOD_S = 10


class Console:
    """A job's two streams. `both` is what `> log 2>&1` keeps, with stdout buffered or not."""

    def __init__(self, buffer_size=0):
        self.now, self.columns, self.leaves_evaluations = 1e9, None, True
        self.both, self.err, self.out = io.StringIO(), io.StringIO(), io.StringIO()
        self._buffer_size, self._buffered = buffer_size, ""
        self._monitor_wakes_at = self.now + MONITOR_PERIOD_S

    def wait(self, seconds):
        """Meanwhile tqdm's monitor thread draws again any fast bar that has stood still."""
        end = self.now + seconds
        while self._monitor_wakes_at < end:
            self.now = max(self.now, self._monitor_wakes_at)
            self._monitor_wakes_at += MONITOR_PERIOD_S
            for bar in tqdm.std.tqdm._instances:
                is_ours = bar.fp == self
                if is_ours and bar.miniters > 1 and self.now - bar.last_print_t >= bar.maxinterval:
                    bar.miniters = 1
                    bar.refresh()
        self.now = end

    def write(self, text):
        self.both.write(text)
        self.err.write(text)

    def flush(self):
        pass

    def print(self, line):
        with tqdm.std.tqdm.external_write_mode(file=self):
            self.out.write(f"{line}\n")
            self._buffered += f"{line}\n"
            if len(self._buffered) > self._buffer_size:
                self.exit()

    def exit(self):
        self.both.write(self._buffered)
        self._buffered = ""

    def evaluate(self, batches, seconds):
        options = {"ncols": self.columns, "leave": self.leaves_evaluations}
        with tqdm.std.tqdm(total=batches, file=self, **options) as bar:
            for _ in range(batches):
                self.wait(seconds / batches)
                bar.update()
            self.print({"eval_loss": 1.0, "eval_runtime": seconds})

    def train(self, total, step_s, *, steps=None, log_every=10, evaluate=(0, 0, 0), metrics=None):
        """`steps` are those of this start. `evaluate` is how often, the batches and the time."""
        steps, began = steps or range(1, total + 1), self.now
        with tqdm.std.tqdm(total=total, file=self, ncols=self.columns) as bar:
            for step in steps:
                self.wait(step_s)
                bar.update(step - bar.n)
                if step % log_every == 0:
                    self.print({"loss": 1.5, **(metrics(step) if metrics else {})})
                if evaluate[0] and step % evaluate[0] == 0:
                    self.evaluate(*evaluate[1:])
            if steps[-1] == total:
                runtime_s = self.now - began
                summary = {"train_runtime": round(runtime_s, 4)}
                summary["train_samples_per_second"] = round(total * BATCH / runtime_s, 3)
                self.print(summary | {"train_steps_per_second": round(total / runtime_s, 3)})


@pytest.fixture
def console(monkeypatch):
    def make(buffer_size=0):
        made = Console(buffer_size)
        monkeypatch.setattr(tqdm.std, "time", lambda: made.now)
        # The real monitor, which another test may have started, is on the real clock.
        monkeypatch.setattr(tqdm.TMonitor, "get_instances", lambda monitor: [])
        return made

    return make


@pytest.mark.parametrize("seed", [*range(25), 29, 59, 148])
def test_any_job_gives_its_steps_and_its_pace(seed, console, cli, tmp_path):
    draw = random.Random(seed)
    job = console(draw.choice([0, 300, 8192]))
    step_s = draw.choice([0.07, 0.4, 1.3, 2.5, 11])
    total = round(draw.uniform(300, 600) / step_s)
    # An evaluation may be as long as training, in batches or in time.
    evaluation = draw.choice([8, total]), draw.choice([20, 700])
    if draw.random() < 0.5:
        job.write("Map: 100%|##| 900/900 [20:00<00:00, 1.00 examples/s]\n")
        job.evaluate(*evaluation)
    every = draw.choice([0, total // 3 + 1])
    job.train(total, step_s, log_every=draw.choice([1, 30, 500]), evaluate=(every, *evaluation))
    if draw.random() < 0.5:
        job.evaluate(*evaluation)
    job.exit()

    both, out, err = (
        save(tmp_path, getattr(job, name).getvalue(), f"job.{name}")
        for name in ("both", "out", "err")
    )
    for files in ([both], [out, err], [err, out]):
        report = cli("report", *files, JOB.replace("-n 8", "-n 800"))
        assert (report["total_steps"], report["global_batch"]) == (total, approx(BATCH, rel=3e-3))
        assert report["step_time_s"] == approx(step_s, rel=0.01)
        evaluations_s = 2 * evaluation[1] if every else 0
        assert report["wall_time_s"] == approx(total * step_s + evaluations_s, abs=1.01)


@pytest.mark.parametrize("every", [1, 7])
def test_frequent_evaluations_leave_one_training_bar(every, console, cli, tmp_path):
    job = console()
    job.train(700, 3, evaluate=(every, 4, 2))
    report = cli("report", save(tmp_path, job.both.getvalue()), SIZED)
    # The bar's last frame comes before the last evaluation.
    assert (report["total_steps"], report["attempts"]) == (700, 1)
    assert report["wall_time_s"] == approx(700 * 3 + (700 // every - 1) * 2, abs=1.01)
    if every > 1:
        assert report["step_time_s"] == approx(3)


def test_standard_error_alone_is_enough(console, cli, tmp_path):
    job = console()
    job.train(200, 2.5)
    job.evaluate(75, 75)
    report = cli("report", save(tmp_path, job.err.getvalue()), SIZED)
    assert (report["mfu"], report["total_steps"]) == (approx(mfu(2.5), rel=0.003), 200)
    assert "bar-read" in report["codes"]


def test_a_longer_prediction_is_not_taken_for_training(console, cli, tmp_path):
    job = console()
    job.train(40, 3)
    job.evaluate(98, 500)
    assert cli("report", save(tmp_path, job.err.getvalue()), SIZED)["mfu"] == approx(mfu(3))
    silent = console()
    silent.train(40, 3, log_every=500)
    silent.evaluate(98, 500)
    assert "nothing shows which" in cli.error(
        "report", save(tmp_path, silent.err.getvalue()), SIZED
    )


def test_a_terminal_keeps_only_the_last_frame_of_a_resumed_bar(cli, tmp_path):
    summary = {"train_runtime": 50.0, "train_samples_per_second": 6.4}
    text = f"100%|####| 40/40 [00:50<00:00,  1.25s/it]\n{summary}\n"
    assert cli("report", save(tmp_path, text), JOB)["mfu"] == approx(mfu(2.5))


@pytest.mark.parametrize("elapsed", ["30:50", "10:00"])
def test_the_last_frame_of_a_running_bar_is_enough(elapsed, cli, tmp_path):
    text = f"{{'loss': 1.5}}\n 37%|###  | 740/2000 [{elapsed}<52:30,  2.50s/it]\n"
    assert cli("report", save(tmp_path, text), SIZED)["mfu"] == approx(mfu(2.5))


def test_a_resumed_bar_continues_the_run(console, cli, tmp_path):
    job = console()
    job.train(200, 3, steps=range(1, 131))
    job.train(200, 3, steps=range(101, 201))
    report = cli("report", save(tmp_path, job.both.getvalue()), JOB)
    assert (report["mfu"], report["attempts"]) == (approx(mfu(3)), 2)
    assert report["total_steps"] == approx(200, abs=1)


def test_two_jobs_in_a_file_keep_their_own_objectives(console, cli, tmp_path):
    job = console()
    job.train(60, 9, metrics=lambda step: {"rewards/chosen": 0.1})
    job.train(100, 3)
    path = save(tmp_path, job.both.getvalue())
    assert cli("report", path, JOB)["mfu"] == approx(mfu(3))
    assert cli("report", path, JOB, "--run 1")["mfu_range"][0] == approx(2 * mfu(9))


@pytest.mark.parametrize("buffer_size", [0, 8192])
def test_late_output_gives_adapters_and_real_tokens(buffer_size, console, cli, tmp_path):
    job = console(buffer_size)
    job.print("trainable params: 20,971,520 || all params: 8,051,232,768 || trainable%: 0.26")
    job.train(400, 3, log_every=1, metrics=lambda step: {"num_tokens": f"{step * TOKENS / 4:.4g}"})
    job.exit()
    options = "--model llama-3-8b --device h100 -n 8"
    report = cli("report", save(tmp_path, job.both.getvalue()), options)
    assert (report["tokens_per_step"], report["seq_len"]) == approx((TOKENS / 4, 2048), rel=1e-3)
    assert report["trainable_params"] == 20_971_520
    assert "log-counts-padding" not in report["codes"]


def test_many_bars_do_not_refuse_another_frameworks_log(cli, tmp_path):
    bars = " 50%|# | 1/2 [00:01<00:01, 1.00s/it]\n100%|##| 2/2 [00:02<00:00, 1.00s/it]\n" * 2100
    assert cli("report", save(tmp_path, bars + printed(megatron)), JOB)["mfu"] == approx(mfu(2.5))


def test_a_bar_at_start_up_does_not_hide_the_steps(cli, tmp_path):
    bar = "\r 50%|##  | {0}/10 [00:{0:02}<00:05,  1.00s/it]\n"
    noise = "node:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n" * 17_000
    text = "".join(bar.format(n) + noise for n in range(1, 8))
    path = save(tmp_path, text + megatron_header() + printed(megatron))
    assert cli("report", path, "--device h100")["mfu"] == approx(mfu(2.5))


@pytest.mark.parametrize(
    ("resumed", "counted_steps"),
    [
        ("  Continuing training from global step 600", 1000),
        ("  Resuming training from checkpoint with epoch 0 and global step 600", 1000),
        ("  Resuming training from checkpoint with epoch 0 and global step 600", 400),
    ],
)
def test_a_resumed_summary_counts_its_own_steps(resumed, counted_steps, cli, tmp_path):
    summary = {"train_runtime": 1000.0, "train_samples_per_second": counted_steps * BATCH / 1000}
    summary["train_steps_per_second"] = counted_steps / 1000
    path = save(tmp_path, f"  Total optimization steps = 1,000\n{resumed}\n{summary}\n")
    assert cli("report", path, JOB)["mfu"] == approx(mfu(2.5))


@pytest.mark.filterwarnings("ignore")
def test_the_real_trainer_with_evaluations(console, monkeypatch, cli, tmp_path):
    import transformers

    job = console()
    clock = types.SimpleNamespace(time=lambda: job.now)
    monkeypatch.setattr(transformers.trainer, "time", clock)
    monkeypatch.setattr(transformers.trainer_utils, "time", clock)
    model = tiny.model()
    model.register_forward_hook(lambda *_: setattr(job, "now", job.now + 2))
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 120
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=40,
        logging_steps=7,
        per_device_train_batch_size=3,
        eval_strategy="steps",
        eval_steps=15,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    with monkeypatch.context() as streams:
        streams.setattr("sys.stdout", job)
        streams.setattr("sys.stderr", job)
        trainer = transformers.Trainer(model, arguments, None, rows, rows)
        trainer.train()
        trainer.evaluate()
    path = save(tmp_path, job.both.getvalue())
    report = cli("report", path, "--params 1B --seq-len 4 --peak-tflops 1 -n 1")
    assert (report["step_time_s"], report["global_batch"], report["total_steps"]) == (2, 3, 40)
    # Two evaluations of 15 batches lie between its steps.
    assert report["wall_time_s"] == 80 + 2 * 30


@pytest.mark.parametrize(
    ("step_s", "every", "evaluation_s"), [(2, 5, 0.8), (2, 10, 1), (0.5, 10, 0.8), (0.3, 25, 1.1)]
)
def test_evaluations_too_short_for_the_bars_clock(
    step_s, every, evaluation_s, console, cli, tmp_path
):
    job = console()
    job.train(1000, step_s, evaluate=(every, 4, evaluation_s))
    (path := tmp_path / "train.log").write_text(job.both.getvalue())
    assert cli("report", path, SIZED)["step_time_s"] == approx(step_s, rel=0.02)


def test_two_bars_that_are_drawn_at_once_are_refused(cli, tmp_path):
    frames = [bar_frame(n, 2, 2 * n) + bar_frame(n - 3, 2, 2 * (n - 3)) for n in range(3, 200)]
    (path := tmp_path / "train.log").write_text("".join(frames))
    assert "drawn at once" in cli.error("report", path, SIZED)


@pytest.mark.parametrize("batches", [300, 3000])
def test_a_fast_bar_that_is_drawn_again_during_each_evaluation(batches, console, cli, tmp_path):
    job = console()
    job.train(3000, 0.07, evaluate=(401, batches, 30))
    report = cli("report", save(tmp_path, job.both.getvalue()), SIZED.replace("-n 8", "-n 800"))
    assert (report["step_time_s"], report["total_steps"]) == (approx(0.07, rel=0.02), 3000)


def test_counters_that_are_drawn_with_no_bar(console, cli, tmp_path):
    job = console()
    job.evaluate(30, 15)
    job.columns = 0
    job.write("Map: 100% 900/900 [20:00<00:00, 1.00 examples/s]\n")
    job.train(200, 2.5, evaluate=(70, 8, 20))
    assert "100% 200/200 [" in job.both.getvalue()
    report = cli("report", save(tmp_path, job.both.getvalue()), JOB)
    assert (report["mfu"], report["total_steps"]) == (approx(mfu(2.5), rel=0.005), 200)


@pytest.mark.parametrize(("step_s", "evaluation_s"), [(2, 25), (2, 260), (0.3, 20), (30, 100)])
def test_evaluations_that_end_short_of_an_equal_total(step_s, evaluation_s, console, cli, tmp_path):
    """As in the Trainer, an inner bar is wiped, so its last frame may be of an earlier batch."""
    job = console()
    job.leaves_evaluations = False
    job.train(500, step_s, evaluate=(100, 500, evaluation_s))
    report = cli("report", save(tmp_path, job.both.getvalue()), SIZED.replace("-n 8", "-n 80"))
    assert (report["total_steps"], report["attempts"]) == (500, 1)
    assert report["step_time_s"] == approx(step_s, rel=0.02)


def test_a_lone_bar_is_a_warning(cli, tmp_path):
    text = "".join(bar_frame(n, 2.5, 2.5 * n) for n in range(1, 100))
    findings = cli("report", save(tmp_path, text), SIZED)["findings"]
    assert [each["severity"] for each in findings if each["code"] == "bar-read"] == ["warning"]


def test_the_batch_of_slow_steps_is_whole(console, cli, tmp_path):
    job = console()
    job.train(20, 1100)  # The summary rounds 16 / 1100 samples a second to 0.015.
    assert cli("report", save(tmp_path, job.both.getvalue()), JOB)["global_batch"] == BATCH
