"""The losses between ranks: a straggler, a pipeline's bubble, and slow or exposed collectives."""

from collections.abc import Iterator
from typing import NamedTuple

from flopsight.analysis.breakdown.links import Link, cards_in_node, is_tensor_parallel, link_under
from flopsight.analysis.breakdown.losses import LEAST_SHARE, TimeLoss, TracedJob, alternatives
from flopsight.core.finding_codes import Code
from flopsight.core.kernel_classes import SEND_RECV
from flopsight.core.quantities import duration, percent, plural, si
from flopsight.core.rank_names import name_ranks
from flopsight.reports.results.breakdown import Bubble, CollectiveTotals, MessageTotals
from flopsight.reports.waterfall_parts import BUBBLE, COMM, PART_LABELS, UNEXPLAINED, WAIT
from flopsight.sources.profiler.profile import Trait

_TRANSFERS = tuple(COMM.values())
_PIPELINE_HINT = "If these are a pipeline's stages, give --pp to see the bubble."
# Smaller messages are bound by latency. A larger one is slow under this share of its link.
_LEAST_MESSAGE_BYTES = 2**20
_SLOW_SHARE = 0.25
# What a call takes however small it is, for each rank in its ring.
_LATENCY_S_PER_RANK = 5e-6


class _SlowMessage(NamedTuple):
    """Messages whose link needs only `needed_share` of the time that they take."""

    collective: str
    message: MessageTotals
    link: Link
    needed_share: float


def communication_losses(job: TracedJob, bubble: Bubble | None) -> Iterator[TimeLoss]:
    profile = job.profile
    sends = any(each.name == SEND_RECV and each.exposed_s for each in profile.collectives)
    # Ranks that wait to send and receive may be the stages of an undeclared pipeline.
    hint = f" {_PIPELINE_HINT}" if sends and not (bubble or profile.stages) else ""
    if profile.stragglers:
        yield _straggler(job, hint)
    if bubble:
        yield _pipeline_bubble(job, bubble)
    if not profile.collectives:
        return
    yield _slow_collective(job) or _exposed_communication(job)
    if _are_ranks_uneven(job) and not profile.stragglers:
        yield TimeLoss(
            Code.UNEVEN_RANKS,
            [WAIT],
            job.own_s(WAIT),
            f"Ranks wait for each other for {job.size(WAIT)}. Different ranks are late at "
            "different times, or their profilers did not start together.",
            "Balance the batches by their size, and look for pauses such as garbage collection."
            + hint,
        )


def _are_ranks_uneven(job: TracedJob) -> bool:
    """Whether they wait for long, apart from any straggler."""
    return job.own_s(WAIT) > 2 * LEAST_SHARE * job.steps_s


def _straggler(job: TracedJob, hint: str) -> TimeLoss:
    profile = job.profile
    worst, *others = profile.stragglers
    message = (
        f"Ranks wait for each other for {job.size(WAIT)}. Rank {worst.rank} reaches its "
        f"collectives {duration(worst.delay_s)} a step later than most, and loses the most in "
        f"'{PART_LABELS[profile.slow_part or UNEXPLAINED]}'."
    )
    gap = next((gap for gap in profile.idle_gaps if gap.rank == worst.rank and gap.host), None)
    if gap and 2 * gap.seconds > worst.delay_s:
        message += f" It spends {duration(gap.seconds)} at a time in {gap.host}."
    if others:
        message += f" Slow too: {name_ranks([other.rank for other in others]).lower()}."
    if _are_ranks_uneven(job):
        message += " The others are late at times too."
    action = "Look at that rank's data, clocks and host. If it is the node, swap it."
    if (profile.steps or 0) < 2:
        message += " With one step, its profiler may just have started later."
        action = "Profile several steps. If it stays so, look at that rank's data and clocks."
    return TimeLoss(Code.STRAGGLER, [WAIT], job.straggler_s, message, action + hint)


def _pipeline_bubble(job: TracedJob, bubble: Bubble) -> TimeLoss:
    message = f"A stage waits for its neighbours for {job.size(BUBBLE)}."
    if bubble.theory_share is not None:
        message += (
            f" At {bubble.stages} equal stages and a micro-batch count of {bubble.micro_batches}, "
            f"that is {percent(bubble.theory_share)} of a step in theory."
        )
    return TimeLoss(
        Code.PIPELINE_BUBBLE,
        [BUBBLE],
        job.own_s(BUBBLE),
        message,
        "Use more micro-batches or an interleaved schedule. If the bubble is larger than in "
        "theory, balance the stages.",
    )


def _transfer_s(job: TracedJob) -> float:
    return job.own_s(*_TRANSFERS)


def _slow_collective(job: TracedJob) -> TimeLoss | None:
    """The loss, if most of the exposed transfers are far below their link's rate."""
    slow = list(_slow_messages(job)) if job.profile.on_device else []
    exposed_s = sum(each.message.exposed_s for each in slow)
    if not exposed_s or 2 * job.scaled(exposed_s) <= _transfer_s(job):
        return None
    collective, worst, link, _ = max(slow, key=lambda each: each.message.exposed_s)
    message = (
        f"Communication that does not overlap with compute takes {job.size(*_TRANSFERS)}. The "
        f"largest part is {collective} of {si(worst.bytes, 'B')} among {worst.group_size:,} "
        f"ranks, in {duration(worst.seconds / worst.calls)} a call. That is a bus bandwidth of "
        f"{si(worst.bus_bytes_per_s, 'B/s')}, where {link.description} carries "
        f"{si(link.bytes_per_s, 'B/s')}."
    )
    test_links = "the links with nccl-tests, and read which transport NCCL_DEBUG=INFO shows."
    if job.profile.missing_ranks or len(job.profile.ranks) < worst.group_size:
        message += " So a rank that was not traced comes late, or a link is faulty or slow."
        action = f"Give the traces of all ranks, to find a late one. If none is, test {test_links}"
    else:
        message += " That excludes waits for late ranks, so a link is faulty or slow."
        action = f"Test {test_links}"
    saved_s = sum(each.message.exposed_s * (1 - each.needed_share) for each in slow)
    recoverable = min(1.0, job.scaled(saved_s) / (_transfer_s(job) or 1))
    return TimeLoss(
        Code.SLOW_COLLECTIVE, _TRANSFERS, _transfer_s(job), message, action, recoverable
    )


def _slow_messages(job: TracedJob) -> Iterator[_SlowMessage]:
    for collective in job.profile.collectives:
        # A send or a receive lasts for as long as its peer keeps it waiting.
        for message in collective.messages if collective.name != SEND_RECV else ():
            link = link_under(message, job.profile, job.rates.device)
            latency_s = message.calls * message.group_size * _LATENCY_S_PER_RANK
            needed_share = message.bus_bytes_per_s / link.bytes_per_s + latency_s / message.seconds
            if message.bytes >= _LEAST_MESSAGE_BYTES and needed_share < _SLOW_SHARE:
                yield _SlowMessage(collective.name, message, link, needed_share)


def _exposed_communication(job: TracedJob) -> TimeLoss:
    worst = max(job.profile.collectives, key=lambda each: job.own_s(COMM[each.name]))
    rate = ""
    if worst.bus_bytes_per_s:
        rate = f" at a bus bandwidth of {si(worst.bus_bytes_per_s, 'B/s')}"
    return TimeLoss(
        Code.EXPOSED_COMMUNICATION,
        _TRANSFERS,
        _transfer_s(job),
        f"Communication that does not overlap with compute takes {job.size(*_TRANSFERS)}. The "
        f"largest part is {worst.name}: {plural(round(worst.calls), 'call')}{rate}. Compute hides "
        f"{percent(1 - worst.exposed_s / (worst.seconds or 1))} of its time.",
        _overlap_advice(job, worst),
    )


def _overlap_advice(job: TracedJob, totals: CollectiveTotals) -> str:
    collective = totals.name
    if collective == SEND_RECV:
        return "Overlap it with compute." if job.profile.stages else _PIPELINE_HINT
    if collective == "all-to-all":
        if job.has(Trait.EXPERTS):
            return "Overlap it with another micro-batch, or keep the experts on fewer nodes."
        if job.has(Trait.EMBEDDING_TABLES):
            return (
                "Overlap the exchange of embeddings with the dense layers or the next batch, "
                "quantise it, or replicate the small tables."
            )
        return "Overlap it with another micro-batch, or keep its group on fewer nodes."
    if job.profile.backward is False:
        return "Split the model over fewer devices."
    tensor_parallel_s = sum(each.exposed_s for each in totals.messages if is_tensor_parallel(each))
    if 2 * tensor_parallel_s > totals.exposed_s - totals.wait_s:
        return (
            "These are tensor parallelism's activations. Overlap them with its matmuls, or lower "
            "its degree."
        )
    if collective != "all-reduce":
        remedies = ["Prefetch it further ahead", "give each rank a larger batch"]
        if job.profile.world_size > cards_in_node(job.profile):
            remedies.append("shard over fewer nodes")
        return f"{alternatives(remedies)}."
    if job.has(Trait.BUCKETED_GRADIENTS) or job.has(Trait.SHARDED_WEIGHTS):
        return (
            "Too little of the backward pass is left to hide it. Give each rank a larger batch, or "
            "reduce the gradients once for several micro-batches (no_sync)."
        )
    return (
        "Reduce gradients in buckets during the backward pass, and once for all micro-batches "
        "(no_sync). If these are tensor parallelism's, overlap them or lower its degree."
    )
