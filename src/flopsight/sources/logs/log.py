"""The types that hold what a training log says, before the user's options fill in the rest."""

from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple

from flopsight.core.finding import Finding
from flopsight.core.layout import JobSetup
from flopsight.core.literals import Recompute
from flopsight.core.model import Model

# The units that a log may count its work in. An "amount" is a number of those.
TOKENS, DEVICE_TOKENS, SEQUENCES, STEPS = "tokens", "device tokens", "sequences", "steps"
# Why a line, or the time between two lines, is no part of the steady steps.
WARM_UP, EVALUATION, CHECKPOINT = "warm-up", "evaluation", "checkpoint"
PROFILER, STALL, BETWEEN = "profiler", "stall", "between-steps"

# What a job trains by, if a step is more than one forward and backward pass over its samples.
# `reference-free` is preference training with no reference model, such as ORPO.
Objective = Literal["dpo", "reference-free", "kto", "reward-model", "distillation", "rl"]
PAIRED_OBJECTIVES: tuple[Objective, ...] = ("dpo", "reference-free", "reward-model")


_SIGNS = (
    *("lora", "lora_rank", "lora_targets", "trains_some_layers", "trainable_params", "all_params"),
    *("dtype", "expert_dtype", "objective", "has_cached_reference", "is_multimodal"),
    *("recompute", "resumed_step", "doubtful_signs"),
)


class TrainerSummary(NamedTuple):
    """The totals that follow from the Hugging Face Trainer's last line. Its rates are rounded."""

    runtime_s: float
    samples: float
    steps: float


class TokenTotal(NamedTuple):
    """A running total of all devices' tokens. Some begin again when a job is resumed."""

    tokens: float
    survives_resume: bool
    has_padding: bool


@dataclass(frozen=True, kw_only=True)
class LoggedSettings:
    """A job's settings, as far as the text outside its step lines shows them.

    None means that the log does not say.
    """

    # The framework, where it prints another's step lines.
    framework: str | None = None

    model: Model | None = None
    name: str | None = None
    # Why a shape that is printed gives no `model`.
    why_no_model: str | None = None
    is_multimodal: bool | None = None
    params: int | None = None
    active_params: int | None = None

    objective: Objective | None = None
    # Whether the reference model's log probabilities were computed before the steps.
    has_cached_reference: bool | None = None
    # How often a step of RL trains on its samples.
    update_epochs: int | None = None
    trainable_params: int | None = None
    # The count beside the trainable one. It has any adapters, and may halve 4-bit weights.
    all_params: int | None = None
    # Whether adapters are trained in every layer, and the model's own weights are frozen.
    lora: bool | None = None
    trains_some_layers: bool | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = None
    # Whether the job trains the model's layers for multi-token prediction.
    mtp: bool | None = None
    recompute: Recompute | None = None
    # The signs as they are if text that may be a printed sample is the job's own.
    doubtful_signs: "LoggedSettings | None" = None

    device: str | None = None
    devices: int | None = None
    dtype: str | None = None
    # Whether jobs that write such a log mostly use FP8 or FP4, and do not say so.
    is_usually_low_precision: bool | None = None
    # The experts' precision, where it alone is lowered.
    expert_dtype: str | None = None
    # The share of the layers that stay in bf16, where the others are lowered.
    bf16_layer_share: float | None = None
    pp: int | None = None
    # The rest of the layout, and the kernels.
    setup: JobSetup | None = None

    seq_len: int | None = None
    # The size of one global step as it was set, and one device's part of it.
    sequences: float | None = None
    tokens: int | None = None
    device_sequences: float | None = None
    micro_batch: int | None = None
    # The mean tokens of a step by the job's own `token_total`.
    counted_tokens: float | None = None
    token_total: TokenTotal | None = None
    # Whether the log's rate leaves out the tokens that have no loss, such as prompts.
    counts_labels_only: bool | None = None

    total_steps: int | None = None
    steps_per_epoch: float | None = None
    resumed_step: int | None = None
    # The first and the last step that the profiler slows.
    profiled_steps: tuple[int, int] | None = None
    summary: TrainerSummary | None = None

    # The framework's own figures: one device's peak and rate, and all devices' work in a step.
    peak: float | None = None
    flops_per_s: float | None = None
    step_flops: float | None = None

    def with_fallback(self, other: "LoggedSettings") -> "LoggedSettings":
        """These settings, with `other`'s where they have none."""
        missing = (each.name for each in fields(self) if getattr(self, each.name) is None)
        return replace(self, **{name: getattr(other, name) for name in missing})

    def without_signs(self) -> "LoggedSettings":
        """The settings without those that a job prints only if they hold."""
        return replace(self, **dict.fromkeys(_SIGNS))

    def after(self, earlier: "LoggedSettings") -> "LoggedSettings":
        """A later start's settings. What its header does not say is as it was.

        If that header is a whole one, a sign that is missing from it no longer holds.
        """
        is_whole = self.model or self.params or self.sequences or self.tokens
        return self.with_fallback(earlier.without_signs() if is_whole else earlier)

    def could_be_same_job(self, other: "LoggedSettings") -> bool:
        """Whether the two agree, where both are known, on all that a restart leaves as it was."""
        pairs = zip(self._lasting_settings(), other._lasting_settings(), strict=True)
        return all(a == b or None in (a, b) for a, b in pairs)

    def _lasting_settings(self) -> tuple[object, ...]:
        params = self.model.params if self.model else self.params
        batch = self.seq_len, self.sequences, self.tokens, self.micro_batch
        has_adapters = bool(self.lora)
        hardware = self.device, self.devices, self.dtype or "bf16"
        return params, self.trainable_params, has_adapters, self.recompute, *hardware, *batch


@dataclass(kw_only=True)
class LineSums:
    """The totals of some step lines.

    `seconds` are by the log's own figures, and `wall_s` by its timestamps. `unclocked` is the part
    of `seconds` that has no timestamps, and so is missing from `wall_s`.
    """

    lines: int = 0
    steps: float = 0.0
    amount: float = 0.0
    seconds: float = 0.0
    wall_s: float = 0.0
    unclocked: float = 0.0

    def __add__(self, other: "LineSums") -> "LineSums":
        return LineSums(
            **{name: value + getattr(other, name) for name, value in vars(self).items()}
        )


class PacePoint(NamedTuple):
    """The work and time of consecutive lines, with the step and the timestamp of the last."""

    step: float
    at: float
    amount: float
    seconds: float


class LoggedPause(NamedTuple):
    """A line that took `extra_s` longer than usual, by timestamps or by the log's own figures."""

    kind: str
    step: float
    at: float
    extra_s: float
    by_clock: bool


@dataclass(kw_only=True)
class JobStart:
    """A summary of the step lines from one start of a job, up to its end or its next restart."""

    settings: LoggedSettings
    # Both are by what else happened during the lines, which for a plain line is `BETWEEN`.
    steady: dict[str, LineSums] = field(default_factory=lambda: defaultdict(LineSums))
    left_out: dict[str, LineSums] = field(default_factory=lambda: defaultdict(LineSums))
    # The amounts and seconds of consecutive stretches of steady lines.
    batches: list[tuple[float, float]] = field(default_factory=list)
    # The medians of the lines' own figures, one for each chunk of lines. See `steady.py`.
    medians: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    series: list[PacePoint] = field(default_factory=list)
    pauses: list[LoggedPause] = field(default_factory=list)
    first_step: float = 0.0
    steps_before: float = 0.0
    last_step: float = 0.0
    # The timestamps of the first line and of the last.
    began: float | None = None
    ended: float | None = None
    # The time from the header's first timestamp to the first line, and that line's own seconds.
    lead_s: float = 0.0
    first_s: float = 0.0

    @property
    def steady_total(self) -> LineSums:
        return sum(self.steady.values(), LineSums())


@dataclass(frozen=True, kw_only=True)
class TrainingLog:
    """A whole log: how it counts, and a summary of each start of a job in it."""

    source: str
    framework: str
    # The convention that the framework counts FLOPs by.
    rule: str | None
    unit: str
    # If not, the log gives rates alone, and its seconds are those of steps of one unit.
    timed: bool
    # Whether its lines have step numbers. Only then are the sums' steps true counts.
    numbered: bool
    # Whether a line's time and amount are those of whole steps.
    per_step: bool
    # Whether the work between two timestamps is known.
    clocked: bool
    # Whether its rates are by a timer that sees only a part of each step.
    has_partial_timer: bool = False
    # Whether the job may raise its batch, with no word of that in its lines.
    batch_may_grow: bool = False
    # Whether its step is a tracker's own, which may count the calls to `log`.
    step_may_count_calls: bool = False
    starts: tuple[JobStart, ...]
    # A table's other columns.
    unused: tuple[str, ...] = ()
    # Whether these are the lines of one run alone, chosen from a table of several.
    chosen: bool = False
    findings: tuple[Finding, ...] = ()
