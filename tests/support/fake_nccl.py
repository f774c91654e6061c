"""The output of nccl-tests, for a ring with a known latency and bandwidth."""

import json

SIZES = [2**power for power in range(10, 32)]


def rows(ranks, passes, latency_s, bytes_per_s, sizes):
    """Each size with its microseconds, and the algorithm's and the bus's GB/s."""
    for size in sizes:
        bus_bytes = passes * size * (ranks - 1) / ranks
        time_s = passes * latency_s + bus_bytes / bytes_per_s
        yield size, time_s * 1e6, size / time_s / 1e9, bus_bytes / time_s / 1e9


def printed(
    nodes=1, name="all_reduce", latency_s=30e-6, bytes_per_s=100e9, *, sizes=SIZES, is_old=False
):
    """An old release does not name its program, and has neither groups nor a `root` column."""
    ranks = 8 * nodes
    lines = [] if is_old else [f"# Collective test starting: {name}_perf"]
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 2147483648 step: 2(factor)", "#"]
    group = "" if is_old else "Group  0 "
    lines += [
        f"#  Rank {rank:2} {group}Pid 41{rank} on node-{rank // 8} device  {rank % 8} [0x1b] H100"
        for rank in range(ranks)
    ]
    root, wrong = ("", "error") if is_old else ("root", "#wrong")
    lines.append(f"#  size  count  type  redop {root}" + f"  time  algbw  busbw {wrong}" * 2)
    lines.append("#   (B)  (elements)" + "  (us)  (GB/s)  (GB/s)" * 2)
    operation = "sum" if name != "all_gather" else "" if is_old else "none"
    passes = 2 if name == "all_reduce" else 1
    for size, time_us, algorithm, bus in rows(ranks, passes, latency_s, bytes_per_s, sizes):
        figures = f"  {time_us:.1f}  {algorithm:.2f}  {bus:.2f}  0"
        lines.append(
            f"  {size}  {size // 4}  float  {operation} {'' if is_old else -1}{figures * 2}"
        )
    lines.append("# Avg bus bandwidth    : 1.5")
    return "\n".join(lines) + "\n"


def saved(nodes=1, name="all_reduce", latency_s=30e-6, bytes_per_s=100e9):
    ranks, passes = 8 * nodes, 2 if name == "all_reduce" else 1
    devices = [{"rank": rank, "group": 0, "hostname": f"n{rank // 8}"} for rank in range(ranks)]
    results = [
        {"size": size, "out_of_place": {"time": time_us, "alg_bw": algorithm, "bus_bw": bus}}
        for size, time_us, algorithm, bus in rows(ranks, passes, latency_s, bytes_per_s, SIZES)
    ]
    config = {"minimum_bytes": SIZES[0], "devices": devices}
    return json.dumps({"args": [f"./build/{name}_perf"], "config": config, "results": results})
