"""The checks of `flopsight bench`. Its `model` suite needs transformers, and is left out."""

from collections.abc import Iterator

from gpu_check.checks import Check, between, equal, holds, skipped
from gpu_check.launcher import Launcher

# A quick search on a card at its power limit may reach only part of the datasheet's rate. A card
# that boosts past its rated clock may beat it a little. Timing launches alone would beat it by far.
LEAST_SHARE, MOST_SHARE = 0.3, 1.25


def check_matmul(launcher: Launcher) -> Iterator[Check]:
    machine = launcher.machine
    # A card tries every precision. Which of the others a CPU runs depends on its instructions.
    needed = [machine.dtype] if machine.card else ["fp32"]
    if machine.has_fp8_cores:
        needed.append("fp8")
    options = [] if machine.card else ["--dtype", "fp32"]
    result = launcher.flopsight("bench", "matmul", "--quick", "--device", machine.device, *options)
    # The rest of the result is left out, since it names the host.
    launcher.details |= {key: result[key] for key in ("device", "matmuls", "findings")}

    yield equal("complete", result["complete"], True)
    statuses = {matmul["dtype"]: matmul["status"] for matmul in result["matmuls"]}
    yield equal("wrong_products", [dtype for dtype in statuses if statuses[dtype] == "wrong"], [])
    for matmul in result["matmuls"]:
        if matmul["dtype"] in needed:
            name = f"{matmul['dtype']}_flops_per_s"
            yield from _rate(name, matmul["sustained_flops_per_s"], matmul["peak_flops_per_s"])
    yield equal("dtypes_left_out", sorted(set(needed) - statuses.keys()), [])


def check_memory(launcher: Launcher) -> Iterator[Check]:
    result = launcher.flopsight("bench", "memory", "--quick", "--device", launcher.machine.device)
    launcher.details |= {key: result[key] for key in ("device", "kernels", "findings")}
    yield equal("complete", result["complete"], True)
    yield from _rate("bytes_per_s", result["bandwidth_bytes_per_s"], result["peak_bytes_per_s"])


def _rate(name: str, rate: float | None, datasheet_rate: float | None) -> Iterator[Check]:
    yield holds(name, rate is not None and rate > 0, rate, "a rate")
    share_name = f"{name}_over_datasheet"
    if not datasheet_rate:
        yield skipped(share_name, "flopsight has no datasheet rate for this device.")
    elif rate:
        yield between(share_name, rate / datasheet_rate, LEAST_SHARE, MOST_SHARE)
