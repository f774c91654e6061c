"""The FLOPs that a meter counted for each component of a job. Fields are part of the record."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from flopsight.core.measures import divide

Role = Literal["trained", "frozen", "generation"]


class Work(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What one component did on one rank.

    `flops` are its model FLOPs by group, and `masked_flops` what `unmasked` adds to them. The three
    after it are in HFU alone. The true model FLOPs lie within `margin_flops` of the count, unless
    some calls had gaps. `seconds` are those of a frozen model's or of generation's own calls.
    `dtype_flops` are the model FLOPs by the precision that they ran in, as far as that is known.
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


class Audit(Struct, kw_only=True, omit_defaults=True, gc=False):
    """Observed `steps`, their model FLOPs, and how far the count had been from those."""

    steps: int = 0
    flops: int = 0
    error_flops: int = 0


# By the component's key.
ComponentWork = Mapping[str, Work]
_AMOUNTS = [name for name in Work.__struct_fields__ if name not in ("flops", "dtype_flops")]


def component_key(role: Role, name: str) -> str:
    return f"{role}:{name}"


def role_of(key: str) -> str:
    return key.partition(":")[0]


def name_of(key: str) -> str:
    return key.partition(":")[2]


def total_work(parts: Iterable[Work]) -> Work:
    parts = list(parts)
    return Work(
        flops=_summed([part.flops for part in parts]),
        dtype_flops=_summed([part.dtype_flops for part in parts]),
        **{name: sum([getattr(part, name) for part in parts]) for name in _AMOUNTS},
    )


def _summed(each: Iterable[Mapping[str, int | float]]) -> dict[str, int | float]:
    totals: dict[str, int | float] = {}
    for amounts in each:
        for name, amount in amounts.items():
            totals[name] = totals.get(name, 0) + amount
    return totals


def summed_work(each: Iterable[ComponentWork]) -> dict[str, Work]:
    parts: dict[str, list[Work]] = {}
    for work in each:
        for key, part in work.items():
            parts.setdefault(key, []).append(part)
    return {key: own[0] if len(own) == 1 else total_work(own) for key, own in parts.items()}


def scaled_work(work: ComponentWork, times: int | float, over: int = 1) -> dict[str, Work]:
    """`work` × `times` ÷ `over`. Integers stay integers where they can."""
    return {
        key: Work(
            flops={group: divide(amount * times, over) for group, amount in part.flops.items()},
            dtype_flops={name: divide(n * times, over) for name, n in part.dtype_flops.items()},
            **{name: divide(getattr(part, name) * times, over) for name in _AMOUNTS},
        )
        for key, part in work.items()
    }


def total_audit(audits: Iterable[Audit | None]) -> Audit | None:
    found = [audit for audit in audits if audit]
    if not found:
        return None
    return Audit(
        steps=sum([audit.steps for audit in found]),
        flops=sum([audit.flops for audit in found]),
        error_flops=sum([audit.error_flops for audit in found]),
    )
