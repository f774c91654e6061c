"""A job that calls `model.forward(...)` or another method. Counts are by hand."""

import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx
from support.metering import components, descend, metered, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from flopsight import Meter

WIDTH, CLASSES, STEPS = 16, 200, 60
# Forward, and the gradients of the weight and of the input.
LAYER_FLOPS, HEAD_FLOPS = 6 * WIDTH * WIDTH, 6 * WIDTH * CLASSES
TOKEN_FLOPS = 2 * LAYER_FLOPS + HEAD_FLOPS


class Tagger(nn.Module):
    def __init__(self, run_layer=lambda layer, states: layer(states)):
        super().__init__()
        self.positions, self.embedding = nn.Embedding(32, WIDTH), nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head, self.small_head = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 3)
        self.run_layer, self.has_small_head = run_layer, False

    def embed(self, input_ids):
        return self.positions(torch.arange(input_ids.shape[1])) + self.embedding(input_ids)

    def logits(self, input_ids):
        states = self.embed(input_ids)
        for layer in self.layers:
            states = self.run_layer(layer, states)
        return self.small_head(states) if self.has_small_head else self.head(states)

    def forward(self, input_ids, attention_mask=None):
        return self.logits(input_ids)

    def loss(self, input_ids, attention_mask):
        return self.logits(input_ids).mean()

    def training_step(self, batch, index):
        return self.logits(batch["input_ids"])

    def on_keywords(self, **batch):
        return self.logits(batch["input_ids"])

    def fit(self, dataset, optimizer):
        for input_ids in dataset.split(4):
            descend(optimizer, self.logits(input_ids))


def text(rng):
    lengths = torch.tensor([rng.randint(3, 20) for _ in range(4)])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    return {
        "input_ids": mask * (1 + torch.arange(mask.shape[1])),
        "attention_mask": mask,
    }, lengths.tolist()


def train(model, call, after=lambda step: None):
    """Returns the report, and each step's real tokens."""
    rng, tokens = random.Random(0), []
    with metered() as job:
        optimizer = sgd(model)
        for step in range(STEPS):
            batch, lengths = text(rng)
            descend(optimizer, call(model, batch))
            tokens.append(sum(lengths))
            after(step)
    return job.report, tokens


WAYS_TO_CALL = {
    "keywords": lambda model, batch: model.forward(**batch),
    "positions": lambda model, batch: model.forward(*batch.values()),
    "a loss": lambda model, batch: model.loss(**batch),
    "a dict": lambda model, batch: model.training_step(batch, 0),
    "any keywords": lambda model, batch: model.on_keywords(**batch),
}
WAYS_TO_RUN_A_LAYER = {
    "plain": lambda layer, states: layer(states),
    "checkpoint": lambda layer, states: checkpoint(layer, states, use_reentrant=False),
    "reentrant": lambda layer, states: checkpoint(layer, states, use_reentrant=True),
    "its forward": lambda layer, states: layer.forward(states),
}


@pytest.mark.parametrize("run_layer", WAYS_TO_RUN_A_LAYER)
@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_a_method_is_counted_on_its_real_tokens(way, run_layer):
    report, tokens = train(Tagger(WAYS_TO_RUN_A_LAYER[run_layer]), WAYS_TO_CALL[way])
    assert report.total_tokens == sum(tokens)
    assert components(report) == {("Tagger", "trained"): approx(sum(tokens) * TOKEN_FLOPS)}
    assert report.mfu_range is None
    assert report.count_check.steps < STEPS


def test_another_head_and_a_frozen_embedding_are_noticed_late_in_the_run():
    model = Tagger()

    def change(step):
        model.has_small_head = step >= 39
        if step == 49:
            model.embedding.requires_grad_(False), model.positions.requires_grad_(False)

    report, tokens = train(model, WAYS_TO_CALL["keywords"], change)
    by_hand = sum(tokens[:40]) * TOKEN_FLOPS + sum(tokens[40:]) * (2 * LAYER_FLOPS + 6 * WIDTH * 3)
    by_hand -= sum(tokens[50:]) * LAYER_FLOPS / 3  # The first layer's input has no gradient.
    # The first call of the small head is not observed, and is estimated.
    assert report.total_model_flops == approx(by_hand, rel=1e-3)


def test_a_teacher_is_work_and_a_validation_is_not():
    model, teacher = Tagger(), Tagger().requires_grad_(False).eval()

    def distil(model, batch):
        with torch.no_grad():
            targets = teacher.forward(**batch)
        return model.forward(**batch) - targets

    def validate(step):
        if step % 20 == 19:
            with torch.no_grad():
                for seed in range(5):
                    model.eval().forward(**text(random.Random(seed))[0])
            model.train()

    report, tokens = train(model, distil, validate)
    assert components(report) == {
        ("Tagger", "trained"): approx(sum(tokens) * TOKEN_FLOPS),
        ("Tagger 2", "frozen"): approx(sum(tokens) * TOKEN_FLOPS / 3),
    }


def test_a_method_that_is_given_the_whole_dataset_is_no_call():
    model = Tagger()
    with metered() as job:
        model.fit(torch.ones(4 * STEPS, 10).long(), sgd(model))
    assert job.totals == (STEPS, STEPS * 40, STEPS * 40 * TOKEN_FLOPS)


def test_the_tokens_of_layers_that_a_function_calls_are_not_their_positions():
    def call(model, batch):
        return model.head(
            model.positions(torch.arange(9)) + model.embedding(torch.ones(4, 9).long())
        )

    report, _ = train(Tagger(), call)
    assert report.total_tokens == STEPS * 4 * 9


def test_a_failed_call_whose_traceback_is_kept_takes_no_later_layers():
    errors, failing = [], [False]

    def run_layer(layer, states):
        if failing[0]:
            raise torch.OutOfMemoryError
        return layer(states)

    def retry(model, batch):
        failing[0] = True
        try:
            model.forward(**{name: part.repeat(2, 1) for name, part in batch.items()})
        except torch.OutOfMemoryError as error:
            errors.append(error)
        failing[0] = False
        return model.forward(**batch)

    report, tokens = train(Tagger(run_layer), retry)
    assert report.total_model_flops == approx(sum(tokens) * TOKEN_FLOPS)


def test_an_argument_is_freed_as_soon_as_the_method_drops_it():
    was_freed = []

    class Dropping(Tagger):
        def forward(self, input_ids, extra):
            states, reference = self.embed(input_ids), weakref.ref(extra)
            del extra
            was_freed.append(reference() is None)
            return self.head(states)

    def call(model, batch):
        return model.forward(batch["input_ids"], torch.zeros(3))

    train(Dropping(), call)
    assert was_freed == [sys.version_info >= (3, 11)] * STEPS


def test_a_debugger_sees_every_line_of_forward():
    def lines_seen(run):
        lines = []

        def trace(frame, event, argument):
            if frame.f_code.co_filename != __file__ or "self" not in frame.f_code.co_varnames:
                return None
            lines.append((event, frame.f_lineno))
            return trace

        model, earlier_trace = Tagger(), sys.gettrace()
        sys.settrace(trace)
        try:
            run(model)
        finally:
            sys.settrace(earlier_trace)
        return lines

    def one_step(model):
        descend(sgd(model), model.forward(torch.ones(2, 5).long()))

    def one_metered_step(model):
        with metered():
            one_step(model)

    assert lines_seen(one_metered_step) == lines_seen(one_step) != []


def test_a_meter_inside_a_metered_job_counts_the_same():
    model = Tagger()
    with Meter(model, peak_tflops=1) as meter:
        report, tokens = train(model, WAYS_TO_CALL["keywords"], lambda step: meter.step())
    by_hand = approx(sum(tokens) * TOKEN_FLOPS)
    assert (report.total_model_flops, meter.report().total_model_flops) == (by_hand, by_hand)


def test_a_method_that_holds_its_locals_finds_them_unchanged():
    class WithLocals(Tagger):
        def loss(self, input_ids, attention_mask):
            arguments = locals()
            del arguments["self"]
            output = self.logits(input_ids)
            assert list(arguments) == ["input_ids", "attention_mask"]
            return output

    report, _ = train(WithLocals(), WAYS_TO_CALL["a loss"])
    assert report.total_steps == STEPS


def test_a_mask_that_forward_has_inverted_still_gives_the_real_tokens():
    class Inverting(Tagger):
        def forward(self, input_ids, attention_mask):
            attention_mask = attention_mask == 0
            return self.logits(input_ids)

    report, tokens = train(Inverting(), WAYS_TO_CALL["keywords"])
    assert report.total_tokens == sum(tokens)
    assert report.total_model_flops == approx(sum(tokens) * TOKEN_FLOPS)


def test_a_teacher_and_a_second_text_inside_a_method_are_calls_of_their_own():
    teacher, rng, second_lengths = Tagger().requires_grad_(False), random.Random(5), []

    class Distilling(Tagger):
        def loss(self, input_ids, attention_mask):
            own = self.logits(input_ids) - teacher(input_ids, attention_mask)
            second, lengths = text(rng)
            second_lengths.extend(lengths)
            return own.mean() + self(**second).mean()

    report, tokens = train(Distilling(), WAYS_TO_CALL["a loss"])
    assert components(report) == {
        ("Distilling", "trained"): approx((sum(tokens) + sum(second_lengths)) * TOKEN_FLOPS),
        ("Tagger", "frozen"): approx(sum(tokens) * TOKEN_FLOPS / 3),
    }


def test_a_method_that_takes_several_steps_on_its_batch():
    class FullBatch(Tagger):
        def fit(self, input_ids, attention_mask, optimizer):
            for _ in range(STEPS):
                descend(optimizer, self.logits(input_ids))

    model, (batch, lengths) = FullBatch(), text(random.Random(0))
    with metered() as job:
        model.fit(**batch, optimizer=sgd(model))
    tokens = STEPS * sum(lengths)
    assert job.totals == (STEPS, tokens, tokens * TOKEN_FLOPS)


def test_another_thread_calls_forward_between_two_layers():
    other = Tagger().requires_grad_(False)
    with ThreadPoolExecutor(1) as worker:

        def run_layer(layer, states):
            worker.submit(other.forward, torch.ones(2, 5).long()).result()
            return layer(states)

        report, tokens = train(Tagger(run_layer), WAYS_TO_CALL["keywords"])
    assert report.total_tokens == sum(tokens)
    assert report.total_model_flops == approx(sum(tokens) * TOKEN_FLOPS)


@pytest.mark.parametrize("is_direct", [False, True])
def test_an_optimizer_among_the_arguments_makes_no_new_kind_of_call(is_direct):
    class Updating(Tagger):
        def train_step(self, input_ids, attention_mask, optimizer, name=None):
            return self.logits(input_ids)

        def forward(self, input_ids, attention_mask, optimizer):
            return self.logits(input_ids)

    model, rng, tokens = Updating(), random.Random(0), 0
    with metered() as job:
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3 * STEPS):
            batch, lengths = text(rng)
            if is_direct:
                output = model.train_step(**batch, optimizer=optimizer, name=f"batch {step}")
            else:
                output = model(**batch, optimizer=optimizer)
            descend(optimizer, output)
            tokens += sum(lengths)
    assert job.report.total_model_flops == approx(tokens * TOKEN_FLOPS)
    assert job.report.count_check.steps < 2 * STEPS


def test_a_validation_inside_a_method_is_no_part_of_its_call():
    class Validating(Tagger):
        steps = 0

        def loss(self, input_ids, attention_mask):
            output = self.logits(input_ids)
            self.steps += 1
            if self.steps % 20 == 0:
                with torch.no_grad():
                    self.eval().logits(torch.ones(50, 20).long())
                self.train()
            return output

    report, tokens = train(Validating(), WAYS_TO_CALL["a loss"])
    assert report.total_model_flops == approx(sum(tokens) * TOKEN_FLOPS)


def test_a_second_pass_in_some_steps_is_a_second_call():
    rng, passes = random.Random(3), []

    class Repeating(Tagger):
        def training_step(self, batch, index):
            passes.append(rng.choice([1, 1, 1, 2]))
            return sum(self.loss(**batch) for _ in range(passes[-1]))

    report, tokens = train(Repeating(), WAYS_TO_CALL["a dict"])
    by_hand = sum(n * m for n, m in zip(tokens, passes, strict=True)) * TOKEN_FLOPS
    assert (report.total_model_flops, report.mfu_range) == (approx(by_hand), None)


def test_a_decoders_method_is_given_the_encoders_states_first():
    class Decoding(Tagger):
        def decode(self, memory, source_mask, target, target_mask):
            return self.logits(target) + memory.mean()

    def call(model, batch):
        return model.decode(torch.ones(4, 30, WIDTH), torch.ones(4, 30).bool(), *batch.values())

    report, tokens = train(Decoding(), call)
    assert report.total_model_flops == approx(sum(tokens) * TOKEN_FLOPS)


def test_a_number_among_a_methods_arguments_sizes_its_work():
    class Sampled(Tagger):
        def loss(self, input_ids, attention_mask, negatives):
            others = self.small_head(torch.ones(negatives, WIDTH, requires_grad=True))
            return self.logits(input_ids).mean() + others.mean()

    rng, negatives = random.Random(2), []

    def call(model, batch):
        negatives.append(rng.randint(100, 900))
        return model.loss(**batch, negatives=negatives[-1])

    report, tokens = train(Sampled(), call)
    by_hand = sum(tokens) * TOKEN_FLOPS + sum(negatives) * 6 * WIDTH * 3
    assert (report.total_model_flops, report.mfu_range) == (approx(by_hand, rel=2e-3), None)


def test_a_second_text_that_is_embedded_first_does_not_lose_the_first_ones_padding():
    class Conditioned(Tagger):
        def loss(self, source, source_mask, target):
            return self.head(self.embedding(target))

    def call(model, batch):
        ids, mask = (nn.functional.pad(each, (0, 20 - each.shape[1])) for each in batch.values())
        return model.loss(ids, mask, torch.ones(4, 20).long())

    report, _ = train(Conditioned(), call)
    assert report.total_model_flops == STEPS * 4 * 20 * HEAD_FLOPS
