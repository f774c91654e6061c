"""What a training log says, before the user's options fill in the rest."""

from collections import defaultdict
from dataclasses import dataclass, field, fields, replace

from flopsight.core.finding import Finding
from flopsight.core.model import Model

# What a log counts its work in.
TOKENS, DEVICE_TOKENS, SEQUENCES, STEPS = "tokens", "device tokens", "sequences", "steps"
# Why a line, or the time between two lines, is no part of the steady steps.
WARM_UP, EVALUATION, CHECKPOINT = "warm-up", "evaluation", "checkpoint"
STALL, BETWEEN = "stall", "between-steps"


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What stands outside the step lines. `sequences` and `tokens` are of one global step.

    `unread` says why a shape that is printed gives no `model`. `recompute` may be `unknown`.
    `peak`, `flops_per_s` (of one device) and `step_flops` (of all) are the framework's own figures.
    """

    model: Model | None = None
    name: str | None = None
    unread: str | None = None
    params: int | None = None
    active_params: int | None = None
    lora: bool | None = None
    recompute: str | None = None
    device: str | None = None
    devices: int | None = None
    dtype: str | None = None
    seq_len: int | None = None
    sequences: float | None = None
    device_sequences: int | None = None
    tokens: int | None = None
    micro_batch: int | None = None
    pp: int | None = None
    peak: float | None = None
    flops_per_s: float | None = None
    step_flops: float | None = None

    def filled(self, other: "Facts") -> "Facts":
        lacking = (each.name for each in fields(self) if getattr(self, each.name) is None)
        return replace(self, **{name: getattr(other, name) for name in lacking})

    @property
    def job(self) -> tuple[object, ...]:
        """What a restart of the same job leaves as it was."""
        size = self.model.params if self.model else self.params
        batch = self.seq_len, self.sequences, self.tokens, self.micro_batch
        return size, self.device, self.devices, self.dtype, self.recompute, *batch


@dataclass(kw_only=True)
class Sums:
    """`seconds` are the log's own. `wall_s` is by timestamps, but for the `unclocked` seconds."""

    lines: int = 0
    steps: float = 0.0
    amount: float = 0.0
    seconds: float = 0.0
    wall_s: float = 0.0
    unclocked: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(kw_only=True)
class Start:
    """The step lines from one start of a job, summed by what else happened during them.

    `batches` are the amounts and seconds of consecutive steady stretches, and `medians` those of
    the lines' own figures. `lead_s` is the time from the header's first timestamp to the first
    line, whose own seconds are `first_s`. Each of `series` is a step, its moment, and the amount
    and seconds of the lines up to it. Each of `pauses` is a kind, a step, its moment, its length,
    and whether that is by timestamps.
    """

    facts: Facts
    steady: dict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    left_out: dict[str, Sums] = field(default_factory=lambda: defaultdict(Sums))
    batches: list[tuple[float, float]] = field(default_factory=list)
    medians: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    series: list[tuple[float, float, float, float]] = field(default_factory=list)
    pauses: list[tuple[str, float, float, float, bool]] = field(default_factory=list)
    first_step: float = 0.0
    steps_before: float = 0.0
    last_step: float = 0.0
    began: float | None = None
    ended: float | None = None
    lead_s: float = 0.0
    first_s: float = 0.0

    @property
    def usual(self) -> Sums:
        return sum(self.steady.values(), Sums())


@dataclass(frozen=True, kw_only=True)
class Log:
    """Amounts are in `unit`. Where a log is not `timed`, it gives rates alone, and its seconds are
    those of steps of one unit. Steps are true counts only if it is `numbered`.

    Where it is `per_step`, a line's time and amount are those of whole steps. `rule` is the
    convention that the framework counts by. `unused` are a table's other columns. If one run has
    been `chosen` from a table of several, these are its lines alone.
    """

    source: str
    framework: str
    rule: str | None
    unit: str
    timed: bool
    numbered: bool
    per_step: bool
    clocked: bool
    starts: tuple[Start, ...]
    unused: tuple[str, ...] = ()
    chosen: bool = False
    findings: tuple[Finding, ...] = ()
