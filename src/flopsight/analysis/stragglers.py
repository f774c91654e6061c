"""What the ranks of a job say about each other: who is slow, who is missing, who is a copy.

Every rank's step takes as long as the slowest one's. The slow rank is the one that does not wait.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import sqrt
from statistics import median

from flopsight.analysis import warmup
from flopsight.analysis.ranks import Attempt, Rank
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.quantities import duration, percent, points
from flopsight.core.rank_names import named
from flopsight.reports.results.breakdown import Straggler

_LEAST_SHARE = 0.10
_LEAST_S = 1e-3
_STANDARD_ERRORS = 3
_FEW_STEPS = 5


def _busy(rank: Rank) -> float:
    return (rank.steady.step_s - rank.steady.blocked_s) / rank.steady.steps


def _work(rank: Rank) -> float:
    ledger = rank.basis.ledger
    return (ledger and ledger.flops("unmasked", rank.steady.counts)) or 1


def find(attempt: Attempt, mfu: float | None) -> tuple[Straggler, ...]:
    """Ranks that are busy for longer than their peers, the slowest first."""
    timed = [rank for rank in attempt.ranks if rank.steady.steps >= _FEW_STEPS]
    stages: dict[int | None, list[Rank]] = {}
    for rank in sorted(timed, key=_busy):
        stages.setdefault(rank.basis.stage, []).append(rank)
    found = []
    for rank in timed if len(timed) > 1 else ():
        peers = stages[rank.basis.stage]
        typical = peers[(len(peers) - 1) // 2]
        usual = _busy(typical)
        if len(peers) == 1:
            # Alone in its pipeline stage, it may take longer as far as it has more to do.
            others = [other for other in timed if other is not rank]
            usual = max(_busy(other) * max(1, _work(rank) / _work(other)) for other in others)
            typical = max(others, key=_busy)
        step_s, excess = rank.steady.step_s / rank.steady.steps, _busy(rank) - usual
        noise = _STANDARD_ERRORS * sqrt(rank.busy_variance + typical.busy_variance)
        if excess > max(_LEAST_SHARE * step_s, _LEAST_S, noise):
            cost = mfu * excess / (step_s - excess) if mfu and step_s > excess else None
            found.append(
                Straggler(rank=rank.number, delay_s=excess, share=excess / step_s, mfu_cost=cost)
            )
    return tuple(sorted(found, key=lambda straggler: -straggler.delay_s))


def _cause(slow: Rank, ranks: Sequence[Rank], delay_s: float) -> tuple[str, str]:
    timed = [rank.steady for rank in ranks if rank.steady.steps]
    own = slow.steady
    if own.data_s / own.steps - median(w.data_s / w.steps for w in timed) > delay_s / 4:
        return "It waits longer for data.", "Look at that rank's loader, its shard and its disk."
    peers = [r.steady for r in ranks if r.steady.steps and r.basis.stage == slow.basis.stage]
    least = min(warmup.size(w) / w.steps for w in peers)
    if least and (more := warmup.size(own) / own.steps / least - 1) > _LEAST_SHARE:
        return f"Its batches are {percent(more)} larger.", "Balance the batches by their tokens."
    return (
        "Its batches are no larger, so its device or host is slow, or it does something that the "
        "others do not.",
        "Check its clocks and temperature, and what else runs there. If it is the node, swap it.",
    )


def findings(attempt: Attempt, stragglers: Sequence[Straggler]) -> Iterator[Finding]:
    if stragglers:
        worst = stragglers[0]
        slow = next(rank for rank in attempt.ranks if rank.number == worst.rank)
        cause, action = _cause(slow, attempt.ranks, worst.delay_s)
        cost = f", which costs {points(worst.mfu_cost)}" if worst.mfu_cost else ""
        rest = [straggler.rank for straggler in stragglers[1:]]
        also = f" {named(rest)} {'are' if rest[1:] else 'is'} slow too." if rest else ""
        yield Code.STRAGGLER.warning(
            message=f"Rank {worst.rank} keeps the others waiting for {duration(worst.delay_s)} a "
            f"step, {percent(worst.share)} of its time{cost}. {cause}{also}",
            action=action,
        )
    if missing := attempt.missing:
        yield Code.MISSING_RANKS.warning(
            message=f"{named(missing)} of {attempt.lead.world_size} left no record here: no meter "
            "ran there, or the file is on another machine. The mean of the others stands in.",
            action="Meter every rank, and give `flopsight report` each machine's folder.",
        )
    basis = attempt.basis
    sizes = {r.basis.ledger.params for r in attempt.ranks if r.basis.ledger and r.basis.pp == 1}
    if len(sizes) > 1 and basis.pp == 1:
        yield Code.RANKS_DIFFER.warning(
            message="The ranks hold models of unlike size, as pipeline stages do, and are counted "
            f"as copies of rank {attempt.lead.rank}'s.",
            action="Give --pp to `flopsight run` or pp= to the meter; or --pp and --model to "
            "`flopsight report`.",
        )
    copies = Counter(rank.basis.batch_id for rank in attempt.ranks if rank.basis.batch_id)
    if (most := max(copies.values(), default=0)) > basis.tp * basis.pp * basis.cp:
        yield Code.SAME_BATCH.info(
            message=f"{most} ranks began with the same batch, and each is counted as work of its "
            "own. That is right for synthetic data, and wrong if they split one model.",
            action="If they split the model, give --tp or --pp. If not, give each rank its own "
            "data, as DistributedSampler does.",
        )
