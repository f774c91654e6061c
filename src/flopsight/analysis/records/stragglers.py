"""What the ranks of a job say about each other: who is slow, who is missing, who is a copy.

Every rank's step takes as long as the slowest one's. The slow rank is the one that does not wait.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import sqrt
from statistics import median

from flopsight.analysis.records.ranks import JobAttempt, RankSummary
from flopsight.analysis.records.warmup import work_size
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent
from flopsight.core.rank_names import name_ranks
from flopsight.reports.results.breakdown import Straggler

# A straggler's delay is over each of these: a share of a step, a time, and the noise.
_LEAST_SHARE = 0.10
_LEAST_DELAY_S = 1e-3
_STANDARD_ERRORS = 3
_FEWEST_STEPS = 5


def find_stragglers(attempt: JobAttempt, mfu: float | None) -> tuple[Straggler, ...]:
    """The ranks that are busy for longer than the median of their stage, the slowest first."""
    ranks = [rank for rank in attempt.ranks if rank.steady.steps >= _FEWEST_STEPS]
    if len(ranks) < 2:
        return ()
    by_stage: dict[int | None, list[RankSummary]] = defaultdict(list)
    for rank in sorted(ranks, key=_busy_s):
        by_stage[rank.basis.own_stage].append(rank)
    stragglers = []
    for rank in ranks:
        peers = by_stage[rank.basis.own_stage]
        if len(peers) > 1:
            typical = peers[(len(peers) - 1) // 2]
            expected_s = _busy_s(typical)
        else:
            # Alone in its pipeline stage, it may take longer as far as it has more to do.
            others = [other for other in ranks if other is not rank]
            typical = max(others, key=_busy_s)
            expected_s = max(_busy_s(r) * max(1, _flops(rank) / _flops(r)) for r in others)
        step_s = rank.steady.step_s / rank.steady.steps
        delay_s = _busy_s(rank) - expected_s
        noise_s = _STANDARD_ERRORS * sqrt(rank.busy_variance + typical.busy_variance)
        if delay_s > max(_LEAST_SHARE * step_s, _LEAST_DELAY_S, noise_s):
            cost = mfu * delay_s / (step_s - delay_s) if mfu and step_s > delay_s else None
            stragglers.append(
                Straggler(rank=rank.number, delay_s=delay_s, share=delay_s / step_s, mfu_cost=cost)
            )
    return tuple(sorted(stragglers, key=lambda straggler: -straggler.delay_s))


def _busy_s(rank: RankSummary) -> float:
    """The time in a steady step that the rank is not waiting for the others."""
    return (rank.steady.step_s - rank.steady.blocked_s) / rank.steady.steps


def _flops(rank: RankSummary) -> float:
    """The rank's work in a steady step: as it was observed, or else by its ledger."""
    if own_flops := sum(work.model_flops for work in rank.steady.work.values()):
        return own_flops / rank.steady.steps
    ledger = rank.basis.ledger
    flops = ledger.flops("unmasked", rank.steady.counts) if ledger else None
    return flops / rank.steady.steps if flops else 1


def rank_findings(attempt: JobAttempt, stragglers: Sequence[Straggler]) -> Iterator[Finding]:
    basis = attempt.basis
    if stragglers:
        yield _straggler_finding(attempt.ranks, stragglers)
    if missing := attempt.missing_ranks:
        yield Code.MISSING_RANKS.warning(
            message=f"{name_ranks(missing)} of {attempt.world_size} left no record here: no meter "
            "ran there, or the file is on another machine. The mean of the other ranks is used "
            "instead.",
            action="Run the meter on every rank, and give `flopsight report` each machine's "
            "folder.",
        )
    sizes = {r.basis.ledger.params for r in attempt.ranks if r.basis.ledger and r.basis.pp == 1}
    if len(sizes) > 1 and basis.pp == 1:
        yield Code.RANKS_DIFFER.warning(
            message="The ranks hold models of different sizes, as pipeline stages do, and are "
            f"counted as copies of rank {attempt.lead.number}'s.",
            action="Give --pp to `flopsight run` or pp= to the meter; or --pp and --model to "
            "`flopsight report`.",
        )
    copies = Counter(rank.basis.batch_id for rank in attempt.ranks if rank.basis.batch_id)
    if (most := max(copies.values(), default=0)) > basis.tp * basis.pp * basis.cp:
        yield Code.SAME_BATCH.info(
            message=f"{most} ranks began with the same batch, and each is counted as separate "
            "work. That is right for synthetic data, and wrong if they split one model.",
            action="If they split the model, give --tp or --pp. If not, give each rank its own "
            "data, as DistributedSampler does.",
        )


def _straggler_finding(ranks: Sequence[RankSummary], stragglers: Sequence[Straggler]) -> Finding:
    worst, *others = stragglers
    slow_rank = next(rank for rank in ranks if rank.number == worst.rank)
    cause, action = _cause_and_action(slow_rank, ranks, worst.delay_s)
    message = (
        f"Rank {worst.rank} keeps the others waiting for {duration(worst.delay_s)} a step. {cause}"
    )
    if others:
        verb = "is" if len(others) == 1 else "are"
        message += f" {name_ranks([other.rank for other in others])} {verb} slow too."
    return Code.STRAGGLER.warning(message, action)


def _cause_and_action(
    slow_rank: RankSummary, ranks: Sequence[RankSummary], delay_s: float
) -> tuple[str, str]:
    slow = slow_rank.steady
    ranks = [rank for rank in ranks if rank.steady.steps]
    usual_data_s = median(rank.steady.data_s / rank.steady.steps for rank in ranks)
    if slow.data_s / slow.steps - usual_data_s > delay_s / 4:
        return "It waits longer for data.", "Look at that rank's loader, its shard and its disk."
    peers = [rank.steady for rank in ranks if rank.basis.own_stage == slow_rank.basis.own_stage]
    least_work = min(work_size(peer) / peer.steps for peer in peers)
    if least_work and (excess := work_size(slow) / slow.steps / least_work - 1) > _LEAST_SHARE:
        return f"Its batches are {percent(excess)} larger.", "Balance the batches by token count."
    return (
        "Its batches are no larger, so its device or host is slow, or it does something that the "
        "others do not.",
        "Check its clocks and temperature, and what else runs there. If the node is at fault, swap "
        "it.",
    )
