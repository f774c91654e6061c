"""Generated GPU traces, in which each part of the waterfall has a known size."""

import random

import pytest
from support.fake_traces import (
    ADD,
    ALL_REDUCE,
    GEMM,
    H100,
    PEAK,
    SEND_RECV,
    Trace,
    finding,
    first_fix,
    micros,
    simple,
)

B200 = {**H100, "name": "NVIDIA B200", "computeMajor": 10, "numSms": 148}


@pytest.fixture
def report(cli, tmp_path):
    def of(*traces, options=PEAK):
        return cli("report", *(trace.save(tmp_path) for trace in traces), options)

    return of


def test_every_part_of_one_step(report):
    trace = Trace().step(0, 1000)
    trace.add("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter", 0, 100)
    trace.kernel("Memcpy HtoD (Pinned -> Device)", 100, 120, 100, cat="gpu_memcpy")
    trace.mm(120, 320, 101)
    trace.kernel("vectorized_layer_norm_kernel", 320, 350, 102)
    trace.kernel("softmax_warp_forward", 350, 360, 103)
    trace.kernel(ADD, 365, 400, 104)
    trace.mm(500, 650, 500)
    trace.kernel(ALL_REDUCE, 600, 800, 501, stream=20)
    trace.kernel("mystery", 800, 810, 502)
    trace.add("user_annotation", "Optimizer.step#AdamW.step", 510, 520)
    trace.kernel(ADD, 810, 1000, 511)
    found = report(trace)
    assert micros(found) == {
        "idle-data": 100,
        "idle-launch": 100,
        "idle-other": 5,
        "comm-all-reduce": 150,
        "memory-norm": 30,
        "memory-softmax": 10,
        "memory-elementwise": 35,
        "memory-optimizer": 190,
        "copies": 20,
        "matmul-below-peak": 150,
        "unexplained": 10,
        "model-arithmetic": 200,
    }
    assert found["mfu"] == found["waterfall"][-1]["share"] == pytest.approx(0.2)
    assert found["flops_coverage"] == pytest.approx(350 / 360)
    assert "mystery" in found["gaps"]
    # Without the 150 us of the all-reduce, 200 us of 850 are arithmetic.
    assert found["fixes"][0].pop("parts") == ["comm-all-reduce"]
    assert found["fixes"][0] == pytest.approx(
        {
            "code": "exposed-communication",
            "share": 0.15,
            "seconds": 150e-6,
            "mfu_gain": 200 / 850 - 0.2,
            "steady_mfu_gain": None,
        }
    )
    gains = [fix["mfu_gain"] for fix in found["fixes"]]
    assert gains == sorted(gains, reverse=True)
    assert found["codes"][: len(gains)] == [fix["code"] for fix in found["fixes"]]


@pytest.mark.parametrize(("start", "exposed"), [(300, 0), (800, 200), (1000, 400)])
@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        (ALL_REDUCE, "comm-all-reduce"),
        ("void dpsk::ep::internode::dispatch<false, 8>(int4*)", "comm-all-to-all"),
        ("void deep_ep::intranode::combine<__nv_bfloat16, 8, 768>", "comm-all-to-all"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>", "comm-all-reduce"),
        ("multimem_all_reduce_kernel<c10::BFloat16, 16>", "comm-all-reduce"),
        ("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", "comm-reduce-scatter"),
    ],
)
def test_only_communication_that_compute_does_not_hide_is_lost(
    kernel, part, start, exposed, report
):
    found = report(simple().kernel(kernel, start, start + 400, 10, stream=20))
    assert micros(found).get(part, 0) == exposed
    assert found["mfu"] == pytest.approx(500 / (1000 + exposed))
    assert found["collectives"][0]["seconds"] == pytest.approx(400e-6)
    assert ("exposed-communication" in found["codes"]) == bool(exposed)


def test_a_generic_kernel_is_named_by_its_arguments(report):
    trace = simple().kernel(
        "ncclDevKernel_Generic", 1000, 1100, 10, **{"Collective name": "_allgather_base"}
    )
    assert micros(report(trace))["comm-all-gather"] == 100


def ranks(late_by, steps=3):
    """Each computes for 400 us and its own delay. The transfer takes 100 us. Clocks differ."""
    period = 500 + max(late_by)
    for rank, delay in enumerate(late_by):
        trace = Trace(rank, len(late_by), origin=10**6 * (1 + 7 * rank))
        for n in range(steps):
            t = n * period
            trace.step(t, t + period, n).mm(t, t + 400 + delay, t)
            trace.kernel(ALL_REDUCE, t + 400 + delay, t + period, t + 1, stream=20)
        yield trace


def test_waiting_stands_apart_from_transfer(report):
    found = report(*ranks([0, 0, 300, 0]))
    parts = micros(found)
    assert (parts["comm-wait"], parts["comm-all-reduce"]) == (3 * 300 * 3 / 4, 3 * 100)
    assert [round(rank["wait_s"] * 1e6) for rank in found["ranks"]] == [900, 900, 0, 900]
    assert [(s["rank"], round(s["delay_s"] * 1e6)) for s in found["stragglers"]] == [(2, 300)]
    # With no delay, a step would take 500 us and not 800. Three ranks of four wait.
    assert found["fixes"][0].pop("parts") == ["comm-wait"]
    assert found["fixes"][0] == pytest.approx(
        {
            "code": "straggler",
            "share": 3 / 4 * 300 / 800,
            "seconds": 900e-6,
            "mfu_gain": 100 / 500 - 100 / 800,
            "steady_mfu_gain": None,
        }
    )
    assert "Rank 2" in finding(found, "straggler")


def test_equal_ranks_have_no_straggler(report):
    found = report(*ranks([0, 3, 1, 2]))
    assert (found["stragglers"], "straggler" in found["codes"]) == ([], False)


def gpipe(stages, micro_batches):
    """A turn takes 200 us each way. A stage spends its idle turns in a receive."""
    turns = micro_batches + stages - 1
    for rank in range(stages):
        trace, now = Trace(rank, stages).step(0, 400 * turns), 0
        forward = range(rank, rank + micro_batches)
        backward = (2 * turns - 1 - turn for turn in reversed(forward))
        for at, turn in enumerate([*forward, *backward]):
            trace.kernel(SEND_RECV, now, 200 * turn, at, stream=20).mm(
                200 * turn, 200 * turn + 200, at
            )
            now = 200 * turn + 200
        yield trace.kernel(SEND_RECV, now, 400 * turns, 200, stream=20)


def test_16_stages_and_64_micro_batches_idle_19_percent(report):
    found = report(*gpipe(16, 64), options=f"{PEAK} --pp 16 --micro-batches 64")
    assert found["bubble"] == pytest.approx(
        {"share": 15 / 79, "stages": 16, "micro_batches": 64, "theory_share": 15 / 79}
    )
    parts = micros(found)
    compute = parts["model-arithmetic"] + parts["matmul-below-peak"]
    assert parts["pipeline-bubble"] / compute == pytest.approx(15 / 64)
    assert "19.0% of a step in theory" in finding(found, "pipeline-bubble")
    assert found["stragglers"] == []


def test_sends_are_no_bubble_until_a_pipeline_is_known(report):
    found = report(*gpipe(2, 2))
    assert found["bubble"] is None
    assert any("--pp" in each["action"] for each in found["findings"])


def test_a_synchronising_host_is_told_from_a_slow_one(report):
    def trace(synchronises):
        made = Trace().step(0, 1000).mm(0, 400, 0).mm(700, 1000, 700)
        if synchronises:
            made.op("aten::item", 1, 401).add("cuda_runtime", "cudaStreamSynchronize", 2, 400)
        return made

    waited, slow = report(trace(True)), report(trace(False))
    assert (micros(waited)["idle-sync"], first_fix(waited)) == (300, "host-sync")
    assert "aten::item" in finding(waited, "host-sync")
    assert (micros(slow)["idle-launch"], first_fix(slow)) == (300, "launch-bound")
    measured = {part["name"]: part["measured"] for part in waited["waterfall"]}
    assert (measured["idle-sync"], measured["model-arithmetic"]) == (False, True)


def test_recompute_raises_hfu_alone(report):
    trace = Trace().step(0, 800).mm(0, 200, 0, **{"Sequence number": 1})
    trace.op("autograd::engine::evaluate_function: MmBackward0", 10, 20)
    trace.mm(200, 400, 11, **{"Sequence number": 2}).mm(400, 600, 12).mm(600, 800, 13)
    found = report(trace)
    assert micros(found) == {"recompute": 200, "matmul-below-peak": 300, "model-arithmetic": 300}
    assert (found["mfu"], found["hfu"], found["phase"]) == (0.375, 0.5, "train")


@pytest.mark.parametrize(
    ("options", "tflops", "rated_mhz"),
    [("--clock-mhz 1410", 1709, 1856), ("--clock-mhz 1410 --rated-clock-mhz 1965", 1615, 1965)],
)
def test_a_held_clock_lowers_the_ceiling(options, tflops, rated_mhz, cli, tmp_path):
    path = simple(card=B200).save(tmp_path)
    found = cli("report", path, options)
    ceiling = found["ceiling"]
    assert (round(ceiling["flops_per_s"] / 1e12), round(ceiling["rated_clock_hz"] / 1e6)) == (
        tflops,
        rated_mhz,
    )
    lost = 5e10 / 1e12 * (1 / tflops - 1 / 2250) * 1e6
    assert micros(found)["unreachable"] == pytest.approx(lost, rel=3e-3)
    assert f"{rated_mhz:,} MHz" in cli.text("report", path, options)


def test_a_sustained_rate_splits_what_matmuls_lose(report):
    found = report(simple(), options=f"{PEAK} --sustained-tflops 80")
    assert micros(found) == {"matmul-below-peak": 375, "unreachable": 125, "model-arithmetic": 500}


def test_work_that_cannot_fit_gives_no_waterfall_of_points(report):
    found = report(simple(), options="--peak-tflops 40")
    assert micros(found) == {"matmul": 1000}
    assert "kernels-above-peak" in found["codes"]


def test_an_operator_has_its_place_on_the_roofline(report):
    (mm,) = report(simple(), options="--device h100")["operators"]
    assert (mm["name"], mm["shapes"], mm["calls"]) == ("aten::mm", [[1000, 5000], [5000, 1000]], 5)
    assert (mm["kernel"], mm["bound"]) == (GEMM, "compute")
    assert mm["intensity"] == pytest.approx(1e10 / (2 * 11e6))
    assert (mm["flops_per_s"], mm["roofline_share"]) == pytest.approx((50e12, 50 / 989.4))


def test_a_models_count_stands_in_or_is_compared(report):
    model = f"{PEAK} --tokens 1000 --phase prefill --params"
    assert "count-mismatch" not in report(simple(), options=f"{model} 25M")["codes"]
    unlike = report(simple(), options=f"{model} 10M")
    assert "2.50 times" in finding(unlike, "count-mismatch")
    assert unlike["mfu"] == pytest.approx(0.5)
    graph = Trace().step(0, 1000).kernel(GEMM, 0, 1000)
    assert report(graph)["mfu"] is None
    found = report(graph, options=f"{model} 10M")
    assert micros(found) == {"matmul-below-peak": 800, "model-arithmetic": 200}
    assert not found["waterfall"][-1]["measured"]


def test_the_window_follows_a_device_that_runs_behind(report):
    trace = Trace().kernel(GEMM, 0, 500, None).step(100, 150).mm(500, 700, 110).mm(700, 900, 120)
    assert micros(report(trace)) == {"matmul-below-peak": 200, "model-arithmetic": 200}
    assert report(trace, options=f"{PEAK} --window all")["window_s"] == pytest.approx(900e-6)


@pytest.mark.parametrize("seed", range(25))
def test_times_are_those_of_a_count_by_the_microsecond(seed, report):
    draw, trace = random.Random(seed), Trace()
    compute, talk, copy = set(), set(), set()
    for at in range(draw.randint(1, 30)):
        start = draw.randrange(300)
        end = start + draw.randint(at == 0, 40)
        name, ticks = draw.choice(
            [(GEMM, compute), (ADD, compute), (ALL_REDUCE, talk), ("M", copy)]
        )
        cat = "gpu_memcpy" if ticks is copy else "kernel"
        trace.kernel(name, start, end, draw.choice([None, start - 3, start]), at, cat)
        ticks.update(range(start, end))
    device = [event for event in trace.events if event["pid"] == 0]
    window = max(e["ts"] + e["dur"] for e in device) - min(e["ts"] for e in device)
    draw.shuffle(trace.events)
    found = report(trace, options=f"{PEAK} --window all")
    ticks = (
        window,
        window - len(compute | talk | copy),
        len(compute),
        len(talk),
        len(talk - compute),
    )
    keys = "window_s", "idle_s", "compute_s", "comm_s", "exposed_comm_s"
    assert tuple(round(found["ranks"][0][key] * 1e6, 3) for key in keys) == ticks
    assert micros(found).get("copies", 0) == len(copy - compute - talk)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--window step", "steps"),
        (f"{PEAK} --sustained-tflops 200", "over the peak"),
        (f"{PEAK} --sustained-tflops 50 --clock-mhz 1400", "Leave out one"),
        ("--device nonesuch", "nonesuch"),
        ("--convention palm", "--model"),
        ("--model gpt2 --phase train", "--tokens"),
        ("--jobs 0", "--jobs"),
    ],
)
def test_mistakes(options, said, cli, tmp_path):
    assert said in cli.error("report", simple().save(tmp_path), options)
