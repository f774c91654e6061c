"""One call of a model: what is known of every call, and what more of an observed one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from flopsight.core.literals import Role
from flopsight.meter.batch_inputs import BatchParts
from flopsight.meter.batches import PLAIN_KEYS, Batch
from flopsight.meter.hooks.layer_weights import WeightCount
from flopsight.meter.live.inputs import WITH_GRADIENT, Size
from flopsight.meter.live.models import LiveModel
from flopsight.meter.live.observation.matmuls import Matmul
from flopsight.meter.live.padding.sources import (
    ArgumentCopies,
    SourceLengths,
    possible_lengths,
    read_lengths,
)
from flopsight.meter.live.roles.call_stacks import CallStack
from flopsight.meter.live.routes.route import Route
from flopsight.meter.live.tokens import CallTokens


class CallKind(NamedTuple):
    """What calls must have in common for one cost formula to price them.

    `model` is None for the code that a step runs before its first call of a model.
    """

    model: LiveModel | None
    argument_names: tuple[str, ...] = ()
    trainable_flags: bytes = b""
    makes_graph: bool = True
    train_mode: bool = True
    decodes: bool = False
    compilations: int = 0

    @property
    def can_train(self) -> bool:
        return self.makes_graph and any(self.trainable_flags)


@dataclass(slots=True, eq=False)
class KeyCounts:
    """What a mask shows of padded keys, for `RealKeys`. It is a tensor until it reaches the host.

    `values` are `is_full`, `keeps_diagonal`, `real_pairs` and `widest`, then each matrix's length,
    and then each one's gaps.
    """

    values: Any


@dataclass(slots=True, eq=False)
class AllowedPairs:
    """What a mask allows in so many `matrices` of scores.

    `values` are the pairs in all, and the most keys of one query. They are a tensor until they
    reach the host. With `skips_padding`, only real tokens were taken as queries. If they were
    read `after_dropout`, they are a little too low. Those of a vast mask are estimated from so many
    `read_queries`. For packed documents, the second value is their pairs with no mask.
    """

    matrices: int
    values: Any
    skips_padding: bool = False
    after_dropout: bool = False
    read_queries: int | None = None
    key_counts: KeyCounts | None = None


@dataclass(slots=True, eq=False)
class ForwardMatmul:
    """A matmul of the forward pass, in the submodule at `path`, which is "" outside all of them.

    `queries` and `keys` are set for attention, fused or written out. A matmul that no operator
    showed has `gradients_by_rule`: the backward products that it needs.
    """

    matmul: Matmul
    path: str
    queries: int = 0
    keys: int = 0
    allowed: AllowedPairs | None = None
    gradients_by_rule: float = 0
    # The `id` of the tensor that its submodule was given, if that ran no other matmul.
    input_id: int | None = None
    # That tensor's shape without its last axis, such as (rows, length).
    input_axes: tuple[int, ...] | None = None
    # The context-parallel ranks that compute it together.
    shared_by: int = 1
    # A chunk of a scan or of sliding attention. A rule prices the whole in its place.
    is_chunk: bool = False
    # The model pads its rows to a multiple of this for the attention's sake.
    pads_to: int = 1
    # It works on another input than the tokens, such as an image.
    inside_tower: bool = False
    # It is attention whose queries, or whose keys, come from such an input.
    has_other_queries: bool = False
    has_other_keys: bool = False
    under_no_grad: bool = False
    # A frozen model's head, in a loss that is fused with the heads of student and teacher.
    is_teachers: bool = False
    # That of an FP8 or FP4 layer around it, which also holds for its gradients.
    layer_dtype: str | None = None


class UnpricedKernel(NamedTuple):
    """A Triton kernel with a matmul, and the number of the autograd `node` that it ran for."""

    name: str
    path: str
    node: int | None


class TopK(NamedTuple):
    """A choice of `taken` among `options` for each of `rows`, as a router makes it."""

    path: str
    rows: int
    options: int
    taken: int


@dataclass(eq=False)
class Observation:
    """The operators of one call, of the code after it, and of their backward pass.

    `custom_backward` ran in a custom autograd function or in checkpointed compiled code, where a
    recomputed matmul looks like any other. `gaps` name work that ran unseen.
    """

    forward: list[ForwardMatmul] = field(default_factory=list)
    backward: Counter[Matmul] = field(default_factory=Counter)
    custom_backward: Counter[Matmul] = field(default_factory=Counter)
    recomputed: Counter[Matmul] = field(default_factory=Counter)
    masks: list[AllowedPairs | KeyCounts] = field(default_factory=list)
    choices: list[TopK] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    unpriced_kernels: list[UnpricedKernel] = field(default_factory=list)
    # The numbers of the autograd nodes in whose forward pass a matmul was seen.
    nodes_with_matmuls: set[int] = field(default_factory=set)
    # None if the call can have no padding but that of its batch's own mask.
    argument_copies: ArgumentCopies | None = None

    @cached_property
    def possible_lengths(self) -> SourceLengths:
        """Every way to read lengths from the call's arguments. It waits for their device."""
        return possible_lengths(self.argument_copies or {})


@dataclass(slots=True, eq=False)
class ModelCall:
    """An outermost call, with the code between it and the next one, such as a fused loss.

    Autograd numbers its nodes in order, and this call's begin at `first_node`. Their number is a
    part of its `route`, which shows a change of depth or a new branch even if it is not observed.
    """

    kind: CallKind
    sizes: tuple[Size, ...]
    first_node: int
    started: float = 0.0
    nodes: int = 0
    # Those that the compiler made meanwhile, as it traced. They are not among the `nodes`.
    compiler_nodes: int = 0
    layer_weights: WeightCount = field(default_factory=WeightCount)
    # The size of those of the model's `ConditionalWeights` that its backward passes reached.
    conditional_weights: int = 0
    backward_passes: int = 0
    last_backward: int = -1
    # False if its backward passes, if any, gave a gradient to its inputs alone.
    gives_weight_gradients: bool = False
    # False once a call with gradients on has ended with no node, as a frozen tower's does.
    may_have_graph: bool = True
    batch: Batch | None = None
    # From the arguments that are known to give the lengths of the model's padded sequences.
    source_lengths: SourceLengths = field(default_factory=dict)
    # How many like calls it stands for. `batch` then has the rows of them all.
    repeats: int = 1
    # From `inputs.labelled_positions` and `inputs.data_sample`.
    labels: Any = None
    data_sample: Any = None
    observation: Observation | None = None
    # None for evaluation, and until the step has ended.
    role: Role | None = None
    ended: float = 0.0
    # The time that observing it took, between its start and its end.
    overhead_s: float = 0.0
    # The time that all observing had taken in its step, when it ended.
    overhead_until_end_s: float = 0.0
    # When the job last finished something else. An evaluation is timed from there.
    idle_since: float | None = None
    batches_loaded: int = 0
    # A dataset or a collator made it, while a `DataLoader` was loading a batch.
    in_loader: bool = False
    generates: bool = False
    # Empty in a step whose calls all train.
    stack: CallStack = ()
    # Whether a framework says that the call is part of a training step. None if none says.
    in_training_step: bool | None = None
    # For decode, where only the end of `generate` shows which rows were still at work.
    tokens: CallTokens | None = None
    # A pipeline's rehearsal, a CUDA graph's capture, or part of the start-up.
    ignored: bool = False
    # It came before the optimizer was made, so it is no step's unless a backward pass reaches it.
    is_set_up: bool = False
    # Its step has ended, and its graph is still alive.
    is_of_earlier_step: bool = False

    @property
    def may_hide_padding(self) -> bool:
        """Not so if it generates, or is a transformers model's on one text and its mask."""
        model, names = self.kind.model, self.kind.argument_names
        if self.generates or model is None:
            return False
        sizes = zip(names, self.sizes, strict=True)
        axes = {name: len(size) for name, size in sizes if isinstance(size, tuple)}
        if not (
            model.is_of_transformers and "attention_mask" in axes and axes.keys() <= PLAIN_KEYS
        ):
            return True
        # Labels with one more axis, such as a spectrogram, are a sequence of their own.
        return axes.get("labels", 0) > axes["attention_mask"]

    def read_padding(self, arguments: BatchParts) -> None:
        """Once it has its `batch`: add the lengths that the model's attention has explained."""
        memory = self.kind.model and self.kind.model.padding.get(self.kind.argument_names)
        if memory and memory.sources:
            self.source_lengths = read_lengths(memory.sources, arguments)
            self.batch = memory.with_token_lengths(self.batch, self.source_lengths)

    @property
    def follows_frozen_call(self) -> bool:
        """Whether it is a step's own code that has taken the sizes of a frozen call's inputs."""
        return self.kind.model is None and bool(self.kind.argument_names)

    @property
    def has_input_with_gradient(self) -> bool:
        """As a rule, such an input is no data, and was made by layers that train."""
        return any(name.endswith(WITH_GRADIENT) for name in self.kind.argument_names)

    @property
    def route(self) -> Route:
        return Route(self.layer_weights.total + self.conditional_weights, self.nodes)

    @property
    def rows(self) -> int:
        """Of its batch, or 0 if unknown. One vector, such as an agent's observation, is one row."""
        batch = self.batch
        if batch is None:
            return 0
        return batch.rows if batch.width or batch.shape else 1

    @property
    def positions(self) -> int:
        """Of its batch of tokens, padding included. 0 if it has none."""
        return self.batch.rows * (self.batch.width or 0) if self.batch else 0

    @property
    def is_training(self) -> bool:
        """In eval mode, a gradient for the inputs alone may be part of an evaluation."""
        return self.backward_passes > 0 and (self.kind.train_mode or self.gives_weight_gradients)


def total_rows(calls: Iterable[ModelCall]) -> int:
    return sum(call.rows for call in calls)


class EngineRequest(NamedTuple):
    """A request to an inference engine for rollouts. A server's devices are not the job's own."""

    started: float
    answered: float
    on_own_devices: bool


@dataclass(slots=True, eq=False)
class TrackedStep:
    """The calls of one step. The first stands for the code that ran before any model was called.

    In a step that `is_as_expected`, every call took a familiar route.
    `optimizer_flops` are known only if the whole step was observed. `asleep_s` is how long the
    process slept before its first call.
    """

    calls: Sequence[ModelCall] = ()
    # More than one where a routine's steps are counted together, and 0 after the last step.
    steps: int = 1
    is_as_expected: bool = True
    is_observed: bool = False
    backward_passes: int = 0
    overhead_s: float = 0.0
    optimizer_flops: int | None = None
    asleep_s: float | None = None
    engine_requests: tuple[EngineRequest, ...] = ()
    # Whether calls were dropped, since there were too many, and whether any of those could train.
    lost_calls: bool = False
    lost_training: bool = False
    # Whether a backward pass reached a call of an earlier step. Its matmuls are not seen.
    has_late_backward: bool = False
    # Whether a CUDA graph was replayed outside any call. It may hold work that was never seen.
    replayed_graphs: bool = False
