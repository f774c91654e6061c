"""What the devices reported of themselves during steady steps."""

from collections.abc import Iterator, Sequence

from flopsight.analysis.ranks import Rank
from flopsight.analysis.stragglers import named
from flopsight.core.finding import Finding
from flopsight.core.quantities import percent
from flopsight.core.result import Telemetry
from flopsight.core.run import THROTTLED, merged

_THROTTLED_SHARE = 0.10
# A busy data-centre GPU sits at its power cap by design, so that is no fault.
_FAULTS = {
    "thermal": "heat",
    "hardware_slowdown": "its hardware slowdown",
    "power_brake": "the power supply's brake",
}


def summary(ranks: Sequence[Rank]) -> Telemetry | None:
    means = merged([rank.steady for rank in ranks]).device
    if not means:
        return None
    return Telemetry(
        sm_clock_hz=means.get("sm_clock_hz"),
        power_w=means.get("power_w"),
        sm_active=means.get("sm_active"),
        tensor_active=means.get("tensor_active"),
        throttled={
            name.removeprefix(THROTTLED): share
            for name, share in means.items()
            if name.startswith(THROTTLED)
        },
    )


def findings(ranks: Sequence[Rank]) -> Iterator[Finding]:
    for reason, cause in _FAULTS.items():
        shares = {r.number: (r.steady.device or {}).get(THROTTLED + reason, 0) for r in ranks}
        if held := [rank for rank, share in shares.items() if share > _THROTTLED_SHARE]:
            yield Finding(
                code="throttled",
                severity="warning",
                message=f"{named(held)}: the clock is held down by {cause} for up to "
                f"{percent(max(shares.values()))} of the time.",
                action="Check that machine's cooling and power. `nvidia-smi -q -d PERFORMANCE` "
                "shows the reasons.",
            )
            return
