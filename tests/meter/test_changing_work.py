"""Jobs whose work is not one model's, or not the same in every step. Counts are by hand.

A linear layer costs 2·rows·inputs·outputs for each of its forward pass, its weight's gradient and
its input's gradient.
"""

import random
import sys
import time
from types import ModuleType

import pytest
import torch
from pytest import approx
from support import tiny
from support.metering import ROWS, components, descend, linear, metered, mlp, sgd
from torch import nn

from flopsight import Meter
from flopsight.meter.hooks import operator_hooks
from flopsight.meter.live.observation import change_watch, sampling


@pytest.fixture
def no_budget(monkeypatch):
    """Only the first steps are observed, and calls of a kind that has not been seen."""
    for name in ("_EARLY_ALLOWANCE_S", "_ALLOWANCE_S", "_SHARE_FOR_NEW_CALLS"):
        monkeypatch.setattr(sampling, name, 0)
    monkeypatch.setattr(sampling, "_OVERDRAFT_S", 60)
    for name in ("_ALLOWANCE_S", "_SHARE_OF_THE_RUN"):
        monkeypatch.setattr(change_watch, name, 0)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = mlp(8, 16), mlp(16, 16)

    def forward(self, features, depth):
        state = self.first(features)
        for _ in range(depth):
            state = self.block(state).tanh()
        return state


def test_depth_that_is_an_argument():
    depths = random.Random(0).choices(range(1, 9), k=150)
    with metered() as job:
        model = Looped()
        optimizer = sgd(model)
        for depth in depths:
            descend(optimizer, model(torch.ones(ROWS, 8), depth))
    by_hand = len(depths) * linear(8, 16, passes=2) + sum(depths) * linear(16, 16)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)
    assert job.report.count_check.steps < len(depths) / 2
    assert job.report.mfu_range is None


class Recurrent(nn.Module):
    """From its 100th call on it has a branch that makes as many nodes as one more token does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.branch = nn.Embedding(50, 8), mlp(8, 8), mlp(8, 64)
        self.calls = 0

    def forward(self, input_ids):
        self.calls += 1
        state = 0
        for token in self.embedding(input_ids).unbind(1):
            state = self.cell(state + token)
        return self.branch(state + 1) if self.calls > 100 else state


def test_a_late_branch_after_a_loop_over_tokens():
    lengths = random.Random(0).choices(range(3, 12), k=160)
    with metered() as job:
        model = Recurrent()
        optimizer = sgd(model)
        for length in lengths:
            descend(optimizer, model(torch.ones(ROWS, length, dtype=torch.long)))
    by_hand = sum(lengths) * linear(8, 8) + 60 * linear(8, 64)
    assert job.report.total_model_flops == approx(by_hand, rel=0.01)


class RandomWidth(nn.Module):
    """Its work depends on neither its input nor its number of graph nodes."""

    def __init__(self):
        super().__init__()
        self.layer, self.rows, self.rng = mlp(8, 8), [], random.Random(0)

    def forward(self, features):
        self.rows.append(self.rng.randint(1, len(features)))
        return self.layer(features[: self.rows[-1]])


def test_work_that_cannot_be_predicted_gives_a_range_that_holds_the_truth(no_budget):
    with metered() as job:
        model = RandomWidth()
        optimizer = sgd(model)
        for _ in range(300):
            descend(optimizer, model(torch.ones(100, 8)))
    report = job.report
    assert report.mfu is None
    assert "count-estimated" in tiny.codes(report)
    steady_rows = model.rows[-report.steady_steps :]
    true_mfu = linear(8, 8, passes=2, rows=sum(steady_rows)) / report.steady_time_s / 1e12
    low, high = report.mfu_range
    assert low <= true_mfu <= high


def test_a_gan_that_freezes_its_discriminator_for_the_generator():
    with metered() as job:
        generator, discriminator = mlp(4, 16), mlp(16, 32, 1)
        for_generator, for_discriminator = sgd(generator), sgd(discriminator)
        for _ in range(50):
            fake = generator(torch.randn(ROWS, 4))
            descend(for_discriminator, discriminator(fake.detach()))
            discriminator.requires_grad_(False)
            descend(for_generator, discriminator(fake))
            discriminator.requires_grad_(True)
    trained = linear(16, 32, passes=2) + linear(32, 1)
    frozen = linear(16, 32, passes=2) + linear(32, 1, passes=2)
    assert job.totals[::2] == (50, 50 * (linear(4, 16, passes=2) + trained + frozen))


def test_an_optimizers_matmuls_are_in_hfu_alone():
    class Orthogonalising(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad = weight.grad @ weight.grad.T @ weight.grad
            super().step()

    with metered() as job:
        model = mlp(8, 16)
        optimizer = Orthogonalising(model.parameters(), 1e-3)
        for _ in range(80):
            descend(optimizer, model(torch.ones(ROWS, 8)))
    needed, of_optimizer = linear(8, 16, passes=2), 2 * (2 * 16 * 8 * 16)
    assert job.totals[::2] == (80, 80 * needed)
    assert job.report.hfu / job.report.mfu == approx(1 + of_optimizer / needed)
    assert "optimizer-matmuls" in [part.name for part in job.report.waterfall]


def test_an_actor_and_a_critic_that_take_turns_after_outside_rollouts():
    class Actor(nn.Linear):
        pass

    class Critic(nn.Linear):
        pass

    with metered() as job:
        actor, critic = Actor(8, 16), Critic(8, 1)
        for_actor, for_critic = sgd(actor), sgd(critic)
        for _ in range(6):
            time.sleep(0.05)
            rollouts = torch.randn(2, ROWS, 8)
            with torch.no_grad():
                actor.eval()(rollouts.flatten(0, 1))
            for model, optimizer in ((critic, for_critic), (actor.train(), for_actor)):
                for batch in rollouts:
                    descend(optimizer, model(batch))
    assert job.report.attempts == 1
    assert "evaluation" not in job.lost
    assert "outside-wait" in tiny.codes(job.report)
    assert components(job.report) == {
        ("Actor", "trained"): 12 * linear(8, 16, passes=2),
        ("Critic", "trained"): 12 * linear(8, 1, passes=2),
        ("Actor", "frozen"): 12 * linear(8, 16, passes=1),
    }


@pytest.mark.parametrize("options", [{}, {"model": tiny.CONFIG}])
@pytest.mark.parametrize(
    ("home", "name", "is_a_server"),
    [("trl.generation.vllm_client", "VLLMClient", True), ("vllm.entrypoints.llm", "LLM", False)],
)
def test_rollouts_by_an_inference_engine_are_named(monkeypatch, home, name, is_a_server, options):
    engine_class = type(name, (), {"generate": lambda self: time.sleep(0.02)})
    monkeypatch.setitem(sys.modules, home, ModuleType(home))
    setattr(sys.modules[home], name, engine_class)
    with metered(options=options) as job:
        model = tiny.model()
        optimizer = sgd(model)
        for _ in range(8):
            engine_class().generate()
            descend(optimizer, model(**tiny.batch(5, 9)).loss)
    report = job.report
    assert report.total_model_flops == 8 * tiny.exact(5, 9)
    assert report.step_time_s > 0.02
    if is_a_server:
        assert "outside-engine" in tiny.codes(report)
    else:
        assert report.mfu is None
        assert report.mfu_range[1] is None


def test_lazy_modules_and_shapes_that_depend_on_values():
    class Clamped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.temperature = nn.LazyLinear(16), nn.Parameter(torch.ones([]))

        def forward(self, features):
            with torch.no_grad():
                self.temperature.clamp_(0.1, 0.5)
            scores = self.layer(features) / self.temperature
            return scores[scores > 0]

    with metered() as job:
        model = Clamped()
        optimizer = sgd(model)
        for _ in range(8):
            descend(optimizer, model(torch.randn(ROWS, 8)))
    assert job.totals[::2] == (8, 8 * linear(8, 16, passes=2))


def test_a_count_of_nothing_is_no_mfu():
    with metered() as job:
        model = nn.LayerNorm(8)
        optimizer = sgd(model)
        for _ in range(8):
            descend(optimizer, model(torch.randn(ROWS, 8)))
    assert (job.report.total_steps, job.report.mfu) == (8, None)


@pytest.mark.parametrize("name", ["rollout", "retrieval", "value_update", "offload"])
def test_a_phases_name_does_not_change_the_mfu(fake_time, name):
    with Meter(peak_tflops=1) as meter:
        for _ in range(20):
            with meter.phase(name):
                fake_time.sleep(0.03)
            fake_time.sleep(0.01)
            meter.step(flops=4e9)
    assert meter.report().mfu == approx(0.1)
    assert "data-wait" not in tiny.codes(meter.report())


@pytest.mark.parametrize("seed", range(4))
def test_a_long_routine_with_padding_and_interruptions(seed, tmp_path):
    """Most steps take the short way, which validation, saving and a second backward all end."""
    rng, lengths = random.Random(seed), []
    with metered() as job:
        model = tiny.model()
        weights = list(model.parameters())
        groups = [weights[:3], weights[3:]] if seed % 2 else [weights]
        optimizers = [torch.optim.SGD(group, 1e-3) for group in groups]
        for _ in range(90):
            for _ in range(rng.choice([2, 2, 2, 2, 3])):
                own = [rng.randint(2, 9) for _ in range(2)]
                model(**tiny.batch(*own, width=9)).loss.backward()
                lengths += own
            for optimizer in optimizers:
                optimizer.step()
            if rng.random() < 0.05:
                with torch.no_grad():
                    model.eval()(torch.randint(100, (3, 7)))
                model.train()
            if rng.random() < 0.05:
                torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert job.totals == (90, sum(lengths), tiny.exact(*lengths))


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(50, 8), mlp(8, 16)

    def forward(self, input_ids, padding_mask=None):
        return self.block(self.embedding(input_ids))


def new_shapes(count):
    return random.Random(0).sample([(r, n) for r in range(2, 12) for n in range(4, 34)], count)


def test_a_routine_in_which_every_batch_has_a_new_shape():
    shapes = new_shapes(200)
    with metered() as job:
        model = Embedded()
        optimizer = sgd(model)
        for shape in shapes:
            descend(optimizer, model(torch.randint(50, shape)))
    tokens = sum(rows * width for rows, width in shapes)
    assert job.totals == (200, tokens, 3 * 2 * 8 * 16 * tokens)


def test_padding_that_begins_late_in_a_routine_of_new_shapes():
    """The first masks hide nothing, and the later ones must be read all the same."""
    tokens = 0
    with metered() as job:
        model = Embedded()
        optimizer = sgd(model)
        for step, shape in enumerate(new_shapes(200)):
            ids = torch.randint(1, 50, shape)
            if step > 150:
                ids[0, 2:] = 0
            descend(optimizer, model(ids, padding_mask=ids != 0))
            tokens += int(ids.count_nonzero())
    assert job.report.total_tokens == tokens


def test_operators_stay_hooked_while_a_formula_is_learned(monkeypatch):
    """Hooking them costs as much as observing a small call."""
    monkeypatch.setattr(sampling, "_EARLY_ALLOWANCE_S", 0)
    monkeypatch.setattr(sampling, "_SHARE_FOR_AUDITS", 1e-9)
    monkeypatch.setattr(sampling, "_ALLOWANCE_S", 60)
    monkeypatch.setattr(change_watch, "_STEPS_OF_A_PACE", 1000)
    watch, watchers = operator_hooks.watch, []
    monkeypatch.setattr(operator_hooks, "watch", lambda each: (watchers.append(each), watch(each)))
    with metered() as job:
        model = mlp(8, 16)
        optimizer = sgd(model)
        for rows in [*(2**power for power in range(12)), 8, 8, 8]:
            descend(optimizer, model(torch.ones(rows, 8)))
        observer = job._tracker.observer
        assert not observer.is_on
    assert job.report.count_check.steps == 12
    assert 1 <= watchers.count(observer) <= 2


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.text, self.sound = nn.Embedding(50, 8), mlp(8, 16), mlp(10, 16)

    def forward(self, input_ids, input_features):
        return self.text(self.embedding(input_ids)) + self.sound(input_features).mean(1, True)


@pytest.mark.parametrize("first", [(7, 10, 13), (10, 7, 13), (30, 7, 13), (7, 30, 13)])
def test_a_length_that_equals_a_size_of_another_input_by_chance(first, no_budget):
    """Every batch has 30 frames of 10 features."""
    lengths = [*first, *[8, 9, 11, 12] * 5]
    with metered() as job:
        model = Transcriber()
        optimizer = sgd(model)
        for length in lengths:
            descend(optimizer, model(torch.ones(2, length).long(), torch.ones(2, 30, 10)))
    text = 3 * 2 * (2 * sum(lengths)) * 8 * 16
    sound = 2 * 2 * (2 * 30 * len(lengths)) * 10 * 16
    assert job.report.total_model_flops == approx(text + sound, rel=1e-6)
    assert job.report.mfu_range is None


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8, bias=False)

    def forward(self, states, mask=None):
        heads = self.project(states)[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)[:, 0]


def attending_flops(length):
    return 3 * 2 * length * 8 * 8 + 12 * 8 * length**2


IMAGES_FLOPS = 2 * (2 * 2 * 16 * 12 * 8 + attending_flops(16))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.layer = nn.Conv2d(3, 8, 2, stride=2, bias=False), Attending()

    def forward(self, pixels):
        return self.layer(self.patch(pixels).flatten(2).mT)


class TwoTowers(nn.Module):
    """The tower is one submodule, or is written out here with parts whose name is `prefix`."""

    def __init__(self, prefix):
        super().__init__()
        self.embedding, self.text, self.prefix = nn.Embedding(50, 8), Attending(), prefix
        tower = Patches()
        if prefix:
            self.add_module(f"{prefix}_patch", tower.patch)
            self.add_module(f"{prefix}_layer", tower.layer)
        else:
            self.other = tower

    def forward(self, input_ids, attention_mask, pixels):
        if self.prefix:
            patches = self.get_submodule(f"{self.prefix}_patch")(pixels).flatten(2).mT
            image = self.get_submodule(f"{self.prefix}_layer")(patches)
        else:
            image = self.other(pixels)
        text = self.text(self.embedding(input_ids), attention_mask[:, None, None].bool())
        return text.mean(1) * image.mean(1)


@pytest.mark.parametrize(
    ("prefix", "widths"),
    [
        ("", [16] * 20),
        ("vision", [16] * 20),
        ("", [16, 9, 12, 20] * 5),
        ("unnamed", [9, 16, 12, 20] * 5),
    ],
)
def test_the_padding_of_a_text_is_not_taken_from_an_image_of_as_many_patches(prefix, widths):
    """Two images of 16 patches, beside a full row of text and one of 3 tokens."""
    with metered() as job:
        model = TwoTowers(prefix)
        optimizer = sgd(model)
        for width in widths:
            mask = (torch.arange(width) < torch.tensor([[width], [3]])).long()
            descend(optimizer, model(mask, mask, torch.ones(2, 3, 8, 8)))
    by_hand = sum(IMAGES_FLOPS + attending_flops(width) + attending_flops(3) for width in widths)
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


@pytest.mark.parametrize("name", ["vision_language_model", "video_model"])
def test_a_whole_model_may_have_a_towers_word_in_its_name(name):
    class Wrapper(nn.Module):
        def forward(self, input_ids, attention_mask, pixels):
            return self.get_submodule(name)(input_ids, attention_mask, pixels)

    with metered() as job:
        model = Wrapper()
        model.add_module(name, TwoTowers(""))
        optimizer = sgd(model)
        mask = (torch.arange(9) < torch.tensor([[9], [3]])).long()
        for _ in range(5):
            descend(optimizer, model(mask, mask, torch.ones(2, 3, 8, 8)))
    by_hand = 5 * (IMAGES_FLOPS + attending_flops(9) + attending_flops(3))
    assert job.report.total_model_flops == approx(by_hand, rel=1e-6)


@pytest.mark.parametrize("short_steps", [{8}, {0, 1, 2}, {1, 5, 20}])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("family", "windows"), [("mistral", (8, 8)), ("gemma2", (8, 999))])
def test_a_batch_too_short_to_show_a_window_does_not_hide_it(
    family, windows, compiled, short_steps, monkeypatch
):
    """The head is frozen, so that the config cannot price the model."""
    monkeypatch.setattr(sampling, "_EARLY_ALLOWANCE_S", 0)
    model = tiny.model(model_type=family, sliding_window=8, head_dim=8, tie_word_embeddings=False)
    model.lm_head.requires_grad_(False)
    rows = [(4, 4) if step in short_steps else (40 + step, 30 + step % 7) for step in range(40)]
    torch.compiler.reset()
    with metered() as job:
        call = torch.compile(model, backend="eager", dynamic=True) if compiled else model
        optimizer = sgd(model)
        for lengths in rows:
            call(**tiny.batch(*lengths)).loss.backward()
            optimizer.step()
    lengths = [length for pair in rows for length in pair]
    pairs = sum(min(keys, w) for w in windows for n in lengths for keys in range(1, n + 1))
    expected = (tiny.PER_TOKEN - 2 * 32 * 100) * sum(lengths) + tiny.PER_PAIR // 2 * pairs
    assert job.report.total_model_flops == approx(expected, rel=1e-6)
