"""Searching for the fastest layouts that fit, among those that a setup leaves open.

Candidates are tried in the order of a time that they cannot beat, so the search can stop early
and still finds the fastest.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from math import inf, isqrt
from typing import NamedTuple

from flopsight.core.layout import Fit, JobSetup, ParallelLayout, RecomputePolicy
from flopsight.planner.constraints import batch_conflict, splits_heads
from flopsight.planner.frameworks import HALF_STATE
from flopsight.planner.job import TrainingJob
from flopsight.planner.memory import MemoryCounter, MemoryUse, judge_fit
from flopsight.planner.step_time import StepTimer

# A search stays within what jobs are known to use. Any value may still be given.
_MOST_TP = 8
_LEAST_CP_TOKENS = 4096
_MOST_MICRO_BATCH_TOKENS = 2**16
_MOST_VPP = 8
# A pipeline's chunks may have room for this share of layers more than the model has.
_MOST_SPARE_LAYERS = 0.1


class Trial(NamedTuple):
    """A layout with its predicted step and memory."""

    layout: ParallelLayout
    step_s: float
    memory: MemoryUse
    fits: Fit


class LayoutSearch:
    """The layouts of one job that agree with `setup`."""

    def __init__(self, job: TrainingJob, setup: JobSetup) -> None:
        self.job = job
        self.timer = StepTimer(job)
        self._setup = setup
        self._memory = MemoryCounter(job)

    def trial(self, layout: ParallelLayout) -> Trial:
        memory = self._memory.peak(layout)
        fits = judge_fit(memory, self.job.chip.capacity_bytes)
        return Trial(layout, self.timer.step_s(layout), memory, fits)

    def fastest(self) -> Trial | None:
        """The fastest layout that fits, if any does."""
        best_s, best = inf, None
        for least_s, candidate in self._candidates(only_hopeful=True):
            if least_s >= best_s:
                break
            for recompute in self._recompute_policies():
                fastest_variant = candidate._replace(recompute=recompute)
                if self._is_hopeless(fastest_variant):
                    continue
                if self.timer.least_step_s(fastest_variant) >= best_s:
                    break
                for layout in self._with_chunks_and_zero(fastest_variant):
                    if self.timer.least_step_s(layout) >= best_s:
                        break
                    if self._memory.surely_overflows(layout):
                        continue
                    if (step_s := self.timer.step_s(layout)) < best_s and self._may_fit(layout):
                        best_s, best = step_s, layout
        return best and self.trial(best)

    def _is_hopeless(self, candidate: ParallelLayout) -> bool:
        """Whether it overflows with any chunks and any ZeRO stage.

        The leanest has one chunk and the most sharding, unless sharding would widen the state.
        """
        stages = self._useful_zero_stages(candidate)
        if self.job.framework.state != HALF_STATE:
            stages = stages[-1:]
        for zero in stages:
            if (candidate.vpp, candidate.zero) != (1, zero):
                candidate = candidate._replace(vpp=1, zero=zero)
            if not self._memory.surely_overflows(candidate):
                return False
        return True

    def _may_fit(self, layout: ParallelLayout) -> bool:
        return judge_fit(self._memory.peak(layout), self.job.chip.capacity_bytes) != "no"

    def trials(self, most: int) -> list[Trial]:
        """About `most` of the most promising layouts, whether they fit or not, the fastest first.

        Each is tried with more recompute until it surely fits.
        """
        trials: dict[ParallelLayout, Trial] = {}
        for _, candidate in self._candidates(only_hopeful=False):
            if len(trials) >= most:
                break
            # One trial is enough to show that not even full recompute would help.
            is_hopeless = self._is_hopeless(
                candidate._replace(recompute=self._recompute_policies()[-1])
            )
            if is_hopeless and candidate.micro_batch > self.micro_batches(candidate)[0]:
                continue
            for variant in self._with_chunks_and_zero(candidate):
                for recompute in self._recompute_policies():
                    trial = self.trial(variant._replace(recompute=recompute))
                    trials[trial.layout] = trial
                    if trial.fits == "yes" or is_hopeless:
                        break
                if is_hopeless:
                    break
        if fastest := self.fastest():
            trials[fastest.layout] = fastest
            if all(trial.fits != "yes" for trial in trials.values()):
                smallest = self.smallest()
                assert smallest
                trials[smallest.layout] = smallest
        return sorted(trials.values(), key=lambda trial: trial.step_s)

    def has_layouts(self) -> bool:
        """Whether the setup and the batch allow any layout, whatever its memory."""
        return any(
            self.chunk_counts(split._replace(micro_batch=micro_batch))
            for split in self._splits()
            for micro_batch in self.micro_batches(split)
        )

    def why_no_layout(self) -> str:
        """Once `check_setup` has passed, it is the batch, the chunks or the framework."""
        job, setup = self.job, self._setup
        if LayoutSearch(job, setup._replace(vpp=None, schedule=None)).has_layouts():
            return (
                "no pipeline here can be interleaved that way: that needs a multiple of --pp "
                f"micro-batches in a step, and chunks that share the {job.shape.layers} layers "
                "evenly. Change --vpp, --pp or --global-batch."
            )
        dp = job.num_devices // setup.replica_devices
        if job.global_batch % (dp * (setup.micro_batch or 1)):
            return batch_conflict(job.global_batch, dp, setup.micro_batch or 1)
        return (
            f"{job.framework.name} has no layout with these options: it shards gradients only "
            "without a pipeline. Give --zero 1, or another --framework."
        )

    def smallest(self) -> Trial | None:
        """The layout that needs the least memory. None if the setup allows no layout at all."""
        recompute = self._recompute_policies()[-1]
        layouts = (
            variant._replace(recompute=recompute)
            for split in self._splits()
            for micro_batch in self._leanest_sizes(self.micro_batches(split))
            for variant in self._with_chunks_and_zero(split._replace(micro_batch=micro_batch))
        )
        smallest = min(layouts, key=lambda each: self._memory.peak(each).reserved, default=None)
        return smallest and self.trial(smallest)

    def _candidates(self, *, only_hopeful: bool) -> list[tuple[float, ParallelLayout]]:
        """Each split and micro-batch with a time that none of its variants can beat, in order."""
        candidates = []
        recompute = self._recompute_policies()[0]
        leanest = self._recompute_policies()[-1]
        for split in self._splits():
            sizes = self.micro_batches(split)
            if all(
                self._is_hopeless(split._replace(micro_batch=size, recompute=leanest))
                for size in self._leanest_sizes(sizes)
            ):
                sizes = [] if only_hopeful else sizes[:1]
            for size in sizes:
                layout = split._replace(micro_batch=size, recompute=recompute)
                if chunks := self.chunk_counts(layout):
                    if chunks[-1] > 1:
                        layout = layout._replace(vpp=chunks[-1])
                    candidates.append((self.timer.least_step_s(layout), layout))
        return sorted(candidates)

    def _leanest_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """The smallest micro-batch, and a whole step in one, which holds no earlier gradients."""
        if self.job.framework.frees_gradients and len(sizes) > 1:
            return sizes[0], sizes[-1]
        return sizes[:1]

    def _splits(self) -> Iterator[ParallelLayout]:
        """The ways to divide the devices, each with the highest ZeRO stage that it may have."""
        job, setup = self.job, self._setup
        shape, devices = job.shape, job.num_devices
        most_tp = min(_MOST_TP, job.cluster.linked_devices)
        if shape.attention:
            most_tp = min(most_tp, shape.attention.kv_heads)
        tps = [tp for tp in self._degrees("tp", most_tp) if splits_heads(shape, tp)]
        cps = self._degrees("cp", job.seq_len // _LEAST_CP_TOKENS)
        cps = [cp for cp in cps if cp == 1 or job.seq_len % (2 * cp) == 0]
        experts = shape.experts.copies if shape.experts else 1
        eps = [ep for ep in self._degrees("ep", experts) if experts % ep == 0]
        for tp, cp, pp in product(tps, cps, self._degrees("pp", shape.layers)):
            if devices % (tp * cp * pp) or not (zero_stages := self.zero_stages(pp)):
                continue
            has_sequence_parallel = setup.sequence_parallel
            is_even = job.seq_len % (tp * cp) == 0
            if has_sequence_parallel is None:
                has_sequence_parallel = job.framework.has_sequence_parallel and is_even
            elif has_sequence_parallel and not (is_even or setup.tp):
                continue
            for ep in eps:
                if (devices // pp) % ep == 0:
                    yield ParallelLayout(
                        dp=devices // (tp * cp * pp),
                        tp=tp,
                        pp=pp,
                        cp=cp,
                        ep=ep,
                        zero=zero_stages[-1],
                        sequence_parallel=has_sequence_parallel and tp > 1,
                        is_gpipe=setup.schedule == "gpipe" and pp > 1,
                    )

    def _degrees(self, name: str, most: int) -> Sequence[int]:
        if given := getattr(self._setup, name):
            return [given]
        if name not in self.job.framework.degrees:
            return [1]
        return [each for each in divisors(self.job.num_devices) if each <= max(1, most)]

    def _with_chunks_and_zero(self, layout: ParallelLayout) -> Iterator[ParallelLayout]:
        stages = self._useful_zero_stages(layout)
        for vpp, zero in product(reversed(self.chunk_counts(layout)), stages):
            yield layout._replace(vpp=vpp, zero=zero)

    def _useful_zero_stages(self, layout: ParallelLayout) -> Sequence[int]:
        if layout.dp * layout.cp * layout.ep == 1 and self._setup.zero is None:
            return [0]  # There is nothing to shard over.
        return self.zero_stages(layout.pp)

    def zero_stages(self, pp: int) -> Sequence[int]:
        framework, given = self.job.framework, self._setup.zero
        stages = framework.zero_stages if given is None else (given,)
        is_given_whole = given is not None and self._setup.pp
        if pp == 1 or framework.pipelines_fsdp or is_given_whole:
            return stages
        return [stage for stage in stages if stage < 2]

    def micro_batches(self, layout: ParallelLayout) -> Sequence[int]:
        """The sizes that divide a replica's batch, each at least 1.5 times the last."""
        replica_batch, remainder = divmod(self.job.global_batch, layout.dp)
        if remainder:
            return []
        if given := self._setup.micro_batch:
            return [] if replica_batch % given else [given]
        sizes = [1]
        for size in divisors(replica_batch):
            is_usual = size * self.job.seq_len <= _MOST_MICRO_BATCH_TOKENS * layout.cp
            fills_pipeline = replica_batch // size >= layout.pp
            if is_usual and fills_pipeline and size >= 1.5 * sizes[-1]:
                sizes.append(size)
        return sizes

    def chunk_counts(self, layout: ParallelLayout) -> Sequence[int]:
        """The values of vpp, from the least."""
        setup, pp = self._setup, layout.pp
        if setup.vpp == 1:
            return [1]
        if setup.vpp and setup.pp:
            return [setup.vpp] if can_interleave(self.job, layout) else []
        may_be_plain = not setup.vpp and setup.schedule != "interleaved"
        counts = [1] if may_be_plain else []
        is_asked = setup.vpp or setup.schedule == "interleaved"
        may_interleave = "vpp" in self.job.framework.degrees and not setup.schedule
        if pp > 1 and (is_asked or may_interleave) and can_interleave(self.job, layout):
            even = _even_chunk_counts(self.job.shape.layers, pp)
            counts += [vpp for vpp in even if setup.vpp in (None, vpp)]
        return counts

    def _recompute_policies(self) -> Sequence[RecomputePolicy]:
        """From the fastest to the leanest."""
        if self._setup.recompute:
            return [self._setup.recompute]
        partial = self.job.partial_recompute
        return ["none", partial, "full"] if partial else ["none", "full"]


def can_interleave(job: TrainingJob, layout: ParallelLayout) -> bool:
    """Megatron runs micro-batches in rounds of pp, and torch in equal rounds of pp or more."""
    micro_batches = job.micro_batches(layout)
    if job.framework.name == "torchtitan":
        return micro_batches % max(1, micro_batches // layout.pp) == 0
    return micro_batches % layout.pp == 0


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return tuple(sorted({*small, *(number // each for each in small)}))


@cache
def _even_chunk_counts(layers: int, pp: int) -> tuple[int, ...]:
    """The values of vpp over 1 that leave no chunk empty, and the stages nearly even."""
    counts = []
    for vpp in range(2, min(_MOST_VPP, layers // pp) + 1):
        room = -(-layers // (pp * vpp)) * pp * vpp
        if room - layers <= max(2, _MOST_SPARE_LAYERS * layers):
            counts.append(vpp)
    return tuple(counts)
