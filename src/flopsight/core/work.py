"""The FLOPs that a meter counted for each component of a job. Fields are part of the record."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from flopsight.core.literals import Role
from flopsight.core.measures import divide

# In a profile that the meter records, the name of the range around each call that trains nothing.
ROLE_RANGES: dict[Role, str] = {
    "frozen": "flopsight: frozen model",
    "generation": "flopsight: generation",
}


class WorkTotals(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What one component did on one rank.

    `flops` are its model FLOPs by group, and `dtype_flops` the same by the precision that they ran
    in, as far as that is known. `masked_flops` are what the `unmasked` convention adds to them.
    Recompute, repeated and optimizer FLOPs count in HFU alone. The true model FLOPs lie within
    `margin_flops` of the count, unless some calls had gaps. `seconds` is the time in the calls of
    a frozen model or of generation.
    """

    flops: dict[str, int | float] = {}
    dtype_flops: dict[str, int | float] = {}
    masked_flops: int | float = 0
    recompute_flops: int | float = 0
    repeated_flops: int | float = 0
    optimizer_flops: int | float = 0
    margin_flops: int | float = 0
    calls_with_gaps: int | float = 0
    seconds: float = 0.0

    @property
    def model_flops(self) -> int | float:
        return sum(self.flops.values())


class CountAudit(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A check of the count: observed `steps` did `flops`, which it missed by `error_flops`."""

    steps: int = 0
    flops: int = 0
    error_flops: int = 0


# Each component's work, under its `component_key`.
WorkByComponent = Mapping[str, WorkTotals]
_SCALAR_FIELDS = [
    name for name in WorkTotals.__struct_fields__ if name not in ("flops", "dtype_flops")
]


def component_key(role: Role, name: str) -> str:
    return f"{role}:{name}"


def role_of(key: str) -> str:
    return key.partition(":")[0]


def name_of(key: str) -> str:
    return key.partition(":")[2]


def total_work(parts: Iterable[WorkTotals]) -> WorkTotals:
    parts = list(parts)
    return WorkTotals(
        flops=_sum_by_key([part.flops for part in parts]),
        dtype_flops=_sum_by_key([part.dtype_flops for part in parts]),
        **{name: sum([getattr(part, name) for part in parts]) for name in _SCALAR_FIELDS},
    )


def _sum_by_key(mappings: Iterable[Mapping[str, int | float]]) -> dict[str, int | float]:
    totals: dict[str, int | float] = {}
    for amounts in mappings:
        for name, amount in amounts.items():
            totals[name] = totals.get(name, 0) + amount
    return totals


def sum_work_by_component(works: Iterable[WorkByComponent]) -> dict[str, WorkTotals]:
    """Each component's total over several steps or ranks."""
    by_key: dict[str, list[WorkTotals]] = {}
    for work in works:
        for key, part in work.items():
            by_key.setdefault(key, []).append(part)
    return {
        key: parts[0] if len(parts) == 1 else total_work(parts) for key, parts in by_key.items()
    }


def scale_work(work: WorkByComponent, times: int | float, over: int = 1) -> dict[str, WorkTotals]:
    """`work` × `times` ÷ `over`. Integers stay integers where they can."""
    return {
        key: WorkTotals(
            flops={group: divide(amount * times, over) for group, amount in part.flops.items()},
            dtype_flops={name: divide(n * times, over) for name, n in part.dtype_flops.items()},
            **{name: divide(getattr(part, name) * times, over) for name in _SCALAR_FIELDS},
        )
        for key, part in work.items()
    }


def total_audit(audits: Iterable[CountAudit | None]) -> CountAudit | None:
    present = [audit for audit in audits if audit]
    if not present:
        return None
    return CountAudit(
        steps=sum([audit.steps for audit in present]),
        flops=sum([audit.flops for audit in present]),
        error_flops=sum([audit.error_flops for audit in present]),
    )
