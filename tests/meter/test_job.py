"""A job that is metered from outside, in this process. tiny.py derives the counts."""

import gc
import pickle
import time
from pathlib import Path

import pytest
import torch
from support import tiny
from support.metering import BATCH, ONE, STEPS, metered, mlp, train
from torch import nn

import flopsight
from flopsight.meter.live import inputs


@pytest.mark.parametrize("micro", [1, 3])
def test_real_tokens_under_accumulation(micro):
    with metered() as job:
        train(tiny.model(), micro=micro)
    assert job.totals == (STEPS, STEPS * micro * 14, STEPS * micro * ONE)
    assert job.report.hfu == job.report.mfu


def test_losses_are_the_same_with_dropout():
    plain = train(tiny.model(attention_dropout=0.3))
    with metered():
        assert train(tiny.model(attention_dropout=0.3)) == plain


@pytest.mark.parametrize("idle", [False, True])
def test_two_optimizers_make_one_step(idle):
    with metered() as job:
        model = tiny.model()
        weights = list(model.parameters())
        optimizers = [torch.optim.SGD(weights[:3], 0.1), torch.optim.AdamW(weights[3:])]
        optimizers += [torch.optim.SGD(weights, 0.1)] * idle
        train(model, optimizers[:2])
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)


def test_a_step_that_the_scaler_skips_is_a_step():
    with metered() as job:
        model, scaler = tiny.model(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(STEPS):
            scaler.scale(model(**BATCH).loss * (float("inf") if step in (0, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == 2**14
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("every", [1, 3])
def test_evaluation_is_time_and_no_work(mode, every):
    def evaluate(step):
        if step % every == every - 1:
            model.eval()
            with mode():
                for _ in range(3):
                    model(**tiny.batch(30))
                    time.sleep(0.03 * (_ < 2))
            model.train()

    with metered() as job:
        model = tiny.model()
        evaluate(every - 1)
        train(model, after=evaluate)
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)
    assert job.lost["evaluation"] > 0.06 * STEPS / every


def test_a_teacher_is_a_frozen_component_of_every_step():
    teacher = mlp(8, 8).requires_grad_(False)
    teacher.register_forward_hook(lambda *_: time.sleep(0.02))
    with metered() as job:
        student = mlp(8, 16, 8)
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        for _ in range(STEPS):
            with torch.no_grad():
                target = teacher(torch.ones(4, 8))
            nn.MSELoss()(student(torch.ones(4, 8)), target).backward()
            optimizer.step()
    trained, frozen = job.report.components
    assert (trained.role, trained.model_flops) == ("trained", STEPS * 4 * (4 * 128 + 6 * 128))
    assert (frozen.role, frozen.model_flops) == ("frozen", STEPS * 4 * 2 * 64)
    assert job.report.total_model_flops == trained.model_flops + frozen.model_flops
    assert min(job.report.step_time_s, frozen.seconds / STEPS) > 0.015
    (part,) = (part for part in job.report.waterfall if part.name == "frozen-models")
    assert part.seconds == pytest.approx(frozen.seconds, rel=0.01)
    assert "evaluation" not in job.lost


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_raises_hfu_alone(reentrant):
    with metered() as job:
        model = tiny.model()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train(model)
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)
    layers_again = (ONE - 6 * 3200 * 14) / 3
    if not reentrant:
        # It stops once it has the last input that the backward pass needs: down_proj's.
        layers_again -= 2 * 2 * 48 * 32 * 14
    assert job.report.hfu / job.report.mfu == pytest.approx(1 + layers_again / ONE)


def test_lora():
    import peft

    with metered() as job:
        train(peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules=["down_proj"])))
    # Forward: all weights, and adapters of 2·(48 + 32). Backward starts at the first adapter,
    # whose input needs no gradient; frozen weights need none either.
    adapter = 160
    forward = 18_560 + 2 * adapter
    backward = (7_680 + 3_200) + 2 * adapter + (2 * adapter - 2 * 48)
    pairs = (15 + 45) * (2 * 128 + 2 * 128 // 1 * 1)
    assert job.report.total_model_flops == STEPS * (2 * (forward + backward) * 14 + pairs)


def test_packed_sequences():
    ids = torch.arange(14)[None]
    batch = {
        "input_ids": ids,
        "labels": ids,
        "position_ids": torch.tensor([[*range(5), *range(9)]]),
    }
    with metered() as job:
        train(tiny.model(), batch=batch)
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)


def test_positional_arguments_and_autocast():
    with metered() as job:
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            with torch.autocast("cpu", torch.bfloat16):
                model(BATCH["input_ids"], BATCH["attention_mask"]).logits.mean().backward()
            optimizer.step()
    assert job.totals == (STEPS, STEPS * 14, STEPS * ONE)
    assert job.report.dtype == "bf16"


class Small(nn.Module):
    """6·(16·16 + 16·50) FLOPs a token."""

    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(50, 16), mlp(16, 16, 50)

    def forward(self, idx):
        return self.layers(self.embed(idx).relu()).square().mean()


def compiled_run(way):
    torch.compiler.reset()
    torch.manual_seed(0)
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = forward = Small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    update = optimizer.step

    def step(ids):
        loss = forward(idx=ids)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss

    if way == "module":
        forward = torch.compile(model, backend=backend, fullgraph=True)
    elif way == "in place":
        model.compile(backend=backend, fullgraph=True)
    elif way == "layers":
        model.layers = torch.compile(model.layers, backend=backend, fullgraph=True)
    elif way == "method":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    elif way == "function":
        forward = torch.compile(lambda idx: model(idx), backend=backend, fullgraph=True)
    elif way == "optimizer":
        update = torch.compile(lambda: optimizer.step(), backend=backend)
    else:
        forward = lambda idx: model(idx)  # noqa: E731

        @torch.compile(backend=backend)
        def step(ids):
            loss = model(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

    losses = [step(torch.arange(12).view(3, 4)).item() for _ in range(12)]
    return losses, len(graphs), len(runs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "way", ["module", "in place", "layers", "method", "function", "optimizer", "whole step"]
)
def test_compiled_code_stays_compiled_and_does_not_recompile(way):
    plain = compiled_run(way)
    with metered() as job:
        assert compiled_run(way) == plain
    assert job.totals == (12, 12 * 12, 12 * 12 * 6 * (256 + 800))
    assert job.lost["compilation"] > 0


def test_a_model_in_parts_and_a_gan():
    with metered() as job:
        maker, judge = mlp(4, 8), mlp(8, 2)
        make, tell = (torch.optim.SGD(part.parameters(), 0.1) for part in (maker, judge))
        for _ in range(STEPS):
            fake = maker(torch.ones(5, 4))
            (judge(torch.ones(5, 8)).sum() - judge(fake.detach()).sum()).backward()
            tell.step()
            judge(fake).sum().backward()
            make.step()
    # Forward and weight gradients everywhere, and an input gradient in the judge's last pass.
    assert job.report.total_steps == STEPS
    assert job.report.total_model_flops == STEPS * 5 * (4 * 32 + 4 * 16 * 2 + 6 * 16)


@pytest.mark.parametrize(("accumulation", "steps"), [(None, 12), (3, 4)])
def test_without_an_optimizer(accumulation, steps):
    import gc

    gc.collect()
    with metered(accumulation=accumulation) as job:
        model = tiny.model()
        for _ in range(12):
            model(**BATCH).loss.backward()
    assert job.totals == (steps, 12 * 14, 12 * ONE)
    assert ("no-optimizer" in tiny.codes(job.report)) == (accumulation is None)


def test_a_job_that_never_steps_says_which_flag_would_help():
    with metered() as job:
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(**BATCH).loss.backward()
        optimizer.zero_grad()
    (finding,) = (f for f in job.report.findings if f.code == "no-steps")
    assert "--accumulation" in finding.action


def test_a_named_model_and_stated_tokens():
    with metered(options={"model": tiny.CONFIG, "seq_len": 4}, tokens=8) as job:
        model = mlp(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    assert job.totals == (STEPS, STEPS * 8, STEPS * tiny.exact(4, 4))
    assert job.report.dtype == "fp32"


def test_a_second_model_is_counted_afresh(tmp_path):
    with metered(tmp_path) as job:
        train(tiny.model())
        train(tiny.model(num_hidden_layers=1))
    smaller = ONE - 6 * 7_680 * 14 - tiny.PER_PAIR * 60 // 2
    assert job.totals == (2 * STEPS, 2 * STEPS * 14, STEPS * (ONE + smaller))
    assert "job-changed" in tiny.codes(job.report)


class Slow:
    def __reduce__(self):
        time.sleep(0.2)
        return int, ()


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(0.05)
        return BATCH


def test_the_whole_day_is_accounted_for(tmp_path):
    with metered() as job:
        time.sleep(0.3)
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(torch.utils.data.DataLoader(SlowData(), batch_size=None)):
            model(**batch).loss.backward()
            optimizer.step()
            if step in (2, STEPS - 1):
                torch.save(Slow(), tmp_path / "saved")
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert job.lost["start-up"] > 0.3
    assert job.lost["checkpoint"] > 0.4
    assert job.lost["data"] > 0.05 * job.report.steady_steps
    assert sum(job.lost.values()) < job.report.wall_time_s
    assert all(part.mfu_cost > 0 for part in job.report.lost_time)


def test_profiled_steps_are_counted_and_not_timed(tmp_path):
    import gzip
    import json

    with metered(tmp_path, profile=2) as job:
        train(tiny.model(), steps=12, after=lambda step: None)
    assert job.totals == (12, 12 * 14, 12 * ONE)
    assert job.report.steady_steps <= 12 - 1 - 2
    (path,) = job.report.profiles
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep#") for event in events) == 2
    heads = [
        e for e in events if e["name"] == "aten::mm" and e["args"]["Input Dims"][1] == [32, 100]
    ]
    assert len(heads) == 2


def test_a_profile_tells_the_operators_of_a_teacher_and_of_generation_apart(tmp_path):
    """The teacher's head has the student's shapes. Generation's has one row."""
    student, teacher = tiny.model(), tiny.model().requires_grad_(False)

    def also(step):
        teacher(**BATCH)
        student.generate(BATCH["input_ids"][:1, :4], min_new_tokens=3, max_new_tokens=3)

    with metered(tmp_path, profile=2) as job:
        train(student, steps=12, after=also)
    heads = {
        (each.part, each.shapes[0][0]): each.calls
        for each in flopsight.report(tmp_path).operators
        if each.name == "aten::mm" and each.shapes[1] == (32, 100)
    }
    assert heads == {("matmul-below-peak", 18): 2, ("frozen-models", 18): 2, ("generation", 1): 6}

    # Without the record, the waterfall has no such parts.
    alone = flopsight.report(*job.report.profiles, peak_tflops=1).operators
    assert [each.calls for each in alone if each.shapes == ((18, 32), (32, 100))] == [4]


def test_a_profiled_teachers_idle_gaps_are_in_its_part(tmp_path):
    teacher = tiny.model().requires_grad_(False)
    teacher.lm_head.register_forward_hook(lambda *_: time.sleep(0.1))
    with metered(tmp_path, profile=2) as job:
        train(tiny.model(), steps=8, after=lambda step: teacher(**BATCH))
    gaps = flopsight.report(tmp_path).idle_gaps
    assert [gap.part for gap in gaps if gap.role and gap.seconds > 0.09] == ["frozen-models"] * 2
    alone = flopsight.report(*job.report.profiles, peak_tflops=1).idle_gaps
    assert {gap.part for gap in alone if gap.role} == {"idle-launch"}


def test_observing_a_teacher_is_the_meters_time_and_not_the_teachers(monkeypatch):
    def slow_sample(arguments):
        time.sleep(0.2)

    monkeypatch.setattr(inputs, "labelled_positions", slow_sample)
    teacher = tiny.model().requires_grad_(False)
    with metered() as job:
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            teacher(**BATCH)
            model(**BATCH).loss.backward()
            optimizer.step()
    _, frozen = job.report.components
    assert 0 < frozen.seconds < 0.4 < job.lost["meter"]


def test_validation_in_a_profiled_step_is_not_marked_as_a_frozen_model(tmp_path):
    student, teacher = tiny.model(), tiny.model().requires_grad_(False)

    def also(step):
        with torch.no_grad():
            student.eval()(torch.full((1, 7), step))
        student.train()
        teacher(**BATCH)

    with metered(tmp_path, profile=2):
        train(student, steps=12, after=also)
    matmuls = [each for each in flopsight.report(tmp_path).operators if each.name == "aten::mm"]
    assert {each.shapes[0][0] for each in matmuls if each.part == "frozen-models"} == {18}


def test_a_profile_of_steps_that_are_faster_than_most_says_so(tmp_path):
    model = mlp(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with metered(tmp_path, profile=2):
        for _ in range(9):
            model(torch.ones(4, 8)).sum().backward()
            time.sleep(0 if torch.autograd._profiler_enabled() else 0.2)
            optimizer.step()
    assert "The difference is unexplained" in flopsight.report(tmp_path).profile_advice


def test_stopping_the_profiler_is_in_no_profiled_step(tmp_path, monkeypatch):
    def slow_search(*objects, search=gc.get_referrers):
        time.sleep(1)  # As in a job with very many objects.
        return search(*objects)

    monkeypatch.setattr(gc, "get_referrers", slow_search)
    with metered(tmp_path, profile=2) as job:
        train(tiny.model(), steps=12, after=lambda step: None)
    assert flopsight.report(*job.report.profiles, peak_tflops=1).breakdown.window_s < 1


def test_closing_leaves_torch_as_it_was():
    def state():
        return torch.save, torch.compile, vars(nn.Module)["_compiled_call_impl"], set(vars(Small))

    before = state()
    with metered():
        compiled_run("module")
    assert state() == before
