"""Work that shapes alone do not give: ranges, dtypes from names, graphs, and servers' marks."""

import random

import pytest
from support.fake_traces import ADD, BF16, GEMM, PEAK, Trace, action, finding, simple

from flopsight.sources.profiler.served_steps import parse_step

FLASH = "flash_fwd_splitkv_kernel"
SHAPE = "--layers 2 --hidden 1024 --heads 8 --ffn 4096 --vocab 1000"
# For each token: four projections and a gated MLP in two layers, and the head.
LAYER_WEIGHTS, HEAD_WEIGHTS = 2 * (4 * 1024**2 + 3 * 1024 * 4096), 1024 * 1000
FLOPS_PER_PAIR = 2 * 4 * 1024


@pytest.mark.parametrize(("hidden", "mfu"), [(20, 500 / 1020), (80, None), (1000, None)])
def test_kernels_with_no_count_give_a_range(hidden, mfu, reported):
    report = reported(simple().kernel("custom_gemm", 1000, 1000 + hidden, at=9), PEAK)
    # A few are taken to run as the others do, at half the peak. More may run at the peak.
    most = 500 + (hidden / 2 if mfu else hidden)
    assert report["mfu"] == (mfu and pytest.approx(mfu))
    assert report["mfu_range"] == pytest.approx([500 / (1000 + hidden), most / (1000 + hidden)])
    assert (report["model_flops_per_s_per_device"] is None) == (mfu is None)
    assert not any("--tflops" in each["action"] for each in report["findings"])


@pytest.mark.parametrize(
    ("kernels", "dtype", "tflops"),
    [
        (["ampere_sgemm_128x64_tn"], "fp32", 66.9),
        (["cutlass_80_tensorop_s1688gemm_256x64_16x4_nn_align4"], "tf32", 494.7),
        (["sm90_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n_tilesize128x128x128"], "fp8", 1978.9),
        # Half of the time at each peak.
        ([GEMM, "deep_gemm::fp8_gemm_kernel"], "fp8+bf16", (989.4 + 1978.9) / 2),
    ],
)
def test_without_shapes_the_names_give_the_peak(kernels, dtype, tflops, reported):
    trace = Trace().step(0, 1000)
    for place, name in enumerate(kernels):
        trace.op("aten::mm", place, place + 1).kernel(name, 400 * place, 400 * place + 400, place)
    report = reported(trace, "--params 1M --tokens 1000 --phase train")
    assert (report["dtype"], report["assumptions"]) == (dtype, [])
    assert report["mfu"] == pytest.approx(6e9 / 1e-3 / tflops / 1e12, rel=2e-3)


def test_a_dtype_that_nothing_shows_is_said_to_be_assumed(reported):
    trace = (
        Trace().step(0, 1000).kernel("my_gemm", 0, 900).kernel("ampere_sgemm_32x32_nn", 900, 950)
    )
    report = reported(trace, "--params 1M --tokens 1000")
    assert (report["dtype"], "dtype-assumed" in report["codes"]) == ("bf16", True)
    assert [("bf16" in text, "--phase" in text) for text in report["assumptions"]] == [
        (False, True),
        (True, False),
    ]
    assert "dtype-assumed" not in reported(trace, "--params 1M --tokens 1000 --dtype fp16")["codes"]


def capture(trace, rows, at=0, names=None, launches_of_add=1):
    """A graph of two matmuls with an addition between them, in 10 us from `at`."""
    calls = [
        ("aten::mm", [[rows, 5000], [5000, 1000]], 1),
        ("aten::add", [[rows, 1000], [rows, 1000]], launches_of_add),
        ("aten::mm", [[rows, 1000], [1000, 5000]], 1),
    ]
    trace.add("cuda_runtime", "cudaStreamBeginCapture", at, at + 1, correlation=9000 + at)
    for place, (name, dims, launches) in enumerate(calls):
        start = at + 2 + 2 * place
        trace.op(name, start, start + 1.5, **{"Input Dims": dims, "Input type": [BF16] * 2})
        named = {"kernel": names[place]} if names else {}
        for n in range(launches):
            link = 9001 + at + 2 * place + n
            trace.add(
                "cuda_runtime", "cudaLaunchKernel", start + n, start + n, correlation=link, **named
            )
    return trace.add("cuda_runtime", "cudaStreamEndCapture", at + 9, at + 10, correlation=9009 + at)


def replays(trace, mark="ProfilerStep#{}", kernels=((GEMM, 200), (ADD, 100), (GEMM, 200))):
    for n in range(2):
        trace.add("user_annotation", mark.format(n), 1000 + 500 * n, 1500 + 500 * n)
        trace.replay(kernels, 1000 + 500 * n, 1000 + 500 * n)
    return trace


@pytest.mark.parametrize("launches_of_add", [1, 2])
def test_a_replay_is_priced_from_its_capture(launches_of_add, reported):
    report = reported(replays(capture(Trace(), 1000, launches_of_add=launches_of_add)), PEAK)
    assert (report["trace_flops"], report["mfu"]) == (4 * 10**10, pytest.approx(0.4))
    assert [op["calls"] for op in report["operators"] if op["name"] == "aten::mm"] == [2, 2]


def test_named_launches_allow_kernels_to_change_places(reported):
    trace = capture(Trace(), 1000, names=["gemm_a", ADD, "gemm_b"])
    report = reported(replays(trace, kernels=[("gemm_b", 100), ("gemm_a", 300), (ADD, 100)]), PEAK)
    seconds = {op["shapes"][0][1]: op["seconds"] for op in report["operators"] if op["flops_per_s"]}
    assert seconds == pytest.approx({5000: 600e-6, 1000: 200e-6})


@pytest.mark.parametrize(("tokens", "rows"), [(100, 100), (101, 500), (2000, None)])
def test_captures_beside_the_trace_are_chosen_by_the_steps_tokens(tokens, rows, cli, tmp_path):
    replays(Trace(), f"execute_context_1({tokens})_generation_0(0)").save(tmp_path)
    for size in (100, 500, 1000):
        capture(Trace(), size).save(tmp_path / "capture_traces", f"bs_{size}_rank0.json.gz")
    report = cli("report", tmp_path, PEAK)
    assert report["trace_flops"] == (rows and 4 * 10**7 * rows)
    assert (len(report["traces"]), len(report["ranks"])) == (1, 1)


def test_a_replay_that_two_captures_fit_is_not_guessed(reported):
    report = reported(replays(capture(capture(Trace(), 1000), 500, at=20)), PEAK)
    assert (report["mfu"], report["mfu_range"]) == (None, pytest.approx([0, 0.8]))
    assert "capture" in action(report, "low-coverage")


def test_a_capture_of_another_graph_is_not_used(reported):
    trace = replays(capture(Trace(), 1000), kernels=[(ADD, 200), (GEMM, 100), (ADD, 200)])
    assert reported(trace, PEAK)["trace_flops"] is None


def vllm_mark(prompts, generated):
    """Each request is its new tokens and all its keys."""

    def sums(requests):
        sq, sk = sum(q for q, _ in requests), sum(k for _, k in requests)
        sqsq, sqsk = sum(q * q for q, _ in requests), sum(q * k for q, k in requests)
        return f"{len(requests)}(sq{sq}sk{sk}sqsq{sqsq}sqsk{sqsk})"

    tokens = sum(q for q, _ in prompts + generated)
    return f"execute_{tokens}_context_{sums(prompts)}_generation_{sums(generated)}"


def causal_pairs(requests):
    return sum(keys - later for new, keys in requests for later in range(new))


def test_a_marks_sums_give_the_causal_pairs():
    rng = random.Random(0)
    for _ in range(200):
        prompts = [
            (q := rng.randint(1, 50), q + rng.randrange(99)) for _ in range(rng.randrange(4))
        ]
        generated = [(1, rng.randint(1, 999)) for _ in range(rng.randrange(4))]
        step = parse_step(vllm_mark(prompts, generated))
        assert step.pairs == causal_pairs(prompts + generated)
        assert step.tokens == sum(q for q, _ in prompts + generated)


@pytest.mark.parametrize(
    ("name", "tokens", "pairs"),
    [
        ("execute_context_2(300)_generation_8(8)", 308, None),
        ("execute_context_1(888_788544)_generation_0(0)", 888, None),
        ("step[DECODE bs=32]", 32, None),
        ("step[EXTEND bs=2 toks=300]", 300, None),
        ("step[DECODE bs=2 g_sq=2 g_sqsq=2 g_sqsk=90 g_sk=90 forward_id=7]", 2, 90),
        ("step[EXTEND bs=1 toks=4 c_sq=4 c_sqsq=16 c_sqsk=24 c_sk=6]", 4, 3 + 4 + 5 + 6),
    ],
)
def test_each_servers_marks(name, tokens, pairs):
    assert (parse_step(name).tokens, parse_step(name).pairs) == (tokens, pairs)


@pytest.mark.parametrize("name", ["step[MIXED bs=5]", "step[VERIFY bs=4]", "step[DRAFT bs=4]"])
def test_a_mark_that_does_not_give_its_tokens_gives_no_work(name):
    assert parse_step(name) is None


def served(*marks, gemm_micros=80):
    trace = Trace().add("user_annotation", "execute_context_0(0)_generation_0(0)", -50, -10)
    for n, mark in enumerate(marks):
        trace.add("user_annotation", mark, 100 * n, 100 * n + 100)
        trace.replay([(GEMM, gemm_micros), (FLASH, 100 - gemm_micros)], 100 * n, 100 * n)
    return trace


def test_a_model_is_counted_by_the_marks(reported):
    prompts, generated = [(100, 100), (700, 900)], [(1, 50), (1, 3000)]
    report = reported(served(vllm_mark(prompts, generated), vllm_mark([], generated)), SHAPE, PEAK)
    flops = 2 * LAYER_WEIGHTS * 804 + 2 * HEAD_WEIGHTS * 6
    flops += FLOPS_PER_PAIR * causal_pairs(prompts + 2 * generated)
    assert report["mfu"] == pytest.approx(flops / 200e-6 / 100e12)
    assert (report["profiled_steps"], report["tokens_per_step"]) == (2, 402)


def test_marks_without_lengths_give_a_range_until_the_context_is_given(reported):
    trace = served("step[DECODE bs=32]")
    least = 32 * (2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) + FLOPS_PER_PAIR) / 100e-6 / 100e12
    report = reported(trace, SHAPE, PEAK)
    assert (report["mfu"], report["mfu_range"]) == (None, pytest.approx([least, least + 0.2]))
    attention = 32 * 999 * FLOPS_PER_PAIR / 100e-6 / 100e12
    assert reported(trace, SHAPE, PEAK, "--context 1000")["mfu"] == pytest.approx(least + attention)


@pytest.mark.parametrize(("bandwidth_gbs", "fires"), [(4000, True), (1200, False)])
def test_decode_is_judged_by_bandwidth(bandwidth_gbs, fires, reported):
    trace = served(vllm_mark([], [(1, 1000)] * 4))
    report = reported(trace, SHAPE, f"--bandwidth-gbs {bandwidth_gbs}")
    # The weights, and in each of two layers a key and a value for every token.
    read_bytes = 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) + 4000 * 2 * 2 * 1024 * 2
    assert report["mbu"] == pytest.approx(read_bytes / 100e-6 / bandwidth_gbs / 1e9, rel=1e-3)
    assert ("decode-bandwidth" in report["codes"]) == fires
    assert report["verdict"]["status"] == ("below-ceiling" if fires else "near-ceiling")
    assert not {"slow-matmul", "slow-attention", "below-ceiling"} & set(report["codes"])


def test_decode_with_no_count_names_its_kernels(reported):
    message = finding(reported(served("step[DECODE bs=32]", gemm_micros=95)), "decode-bandwidth")
    assert "bandwidth" in message
    assert "nvjet" in message
    assert "95.0%" in message


def test_decode_is_known_by_its_shapes(reported):
    trace = Trace().run("aten::mm", [[8, 4096], [4096, 16384]], GEMM, 90)
    dims = [[8, 32, 1, 128], [8, 32, 100, 128], [8, 32, 100, 128], [], []]
    values = {"Concrete Inputs": ["", "", "", "0.", "False"]}
    trace.run("aten::_scaled_dot_product_flash_attention", dims, FLASH, 10, **values)
    read_bytes = 2 * (4096 * 16384 + 8 * (4096 + 16384)) + 2 * 8 * 32 * 128 * (200 + 2)
    assert reported(trace)["mbu"] == pytest.approx(read_bytes / 100e-6 / 3.35e12)


def test_options_for_decodes_bytes_are_refused_for_other_traces(cli, tmp_path):
    assert "traffic of decode" in cli.error("report", simple().save(tmp_path), "--kv-dtype fp8")


def test_one_pooling_query_does_not_make_decode(reported):
    trace = Trace().run("aten::mm", [[4096, 4096], [4096, 4096]], GEMM, 300)
    dims = [[8, 32, 1, 128], [8, 32, 100, 128], [8, 32, 100, 128], [], []]
    values = {"Concrete Inputs": ["", "", "", "0.", "False"]}
    trace.run("aten::_scaled_dot_product_flash_attention", dims, FLASH, 10, **values)
    assert reported(trace)["mbu"] is None


@pytest.mark.parametrize("name", ["my_gemm_kernel_3f8a91", "matmul_buf4_kernel"])
def test_letters_that_only_look_like_a_dtype(name, reported):
    assert reported(Trace().run("aten::mm", [[512, 512]] * 2, name, 50))["dtype"] == "bf16"


@pytest.mark.parametrize(
    ("warm_up", "flops"), [(GEMM, 4 * 10**10), ("small_gemm", None), (None, 4 * 10**10)]
)
def test_a_captures_warm_up_confirms_it_or_rules_it_out(warm_up, flops, reported):
    trace = Trace()
    if warm_up:
        trace.run("aten::mm", [[1000, 5000], [5000, 1000]], warm_up, 5)
    report = reported(replays(capture(trace, 1000, at=100)), PEAK)
    assert (report["trace_flops"], "graphs-matched" in report["codes"]) == (flops, not warm_up)


def test_one_capture_does_not_price_two_unlike_graphs(reported):
    trace = replays(capture(Trace(), 1000))
    trace.replay([("other_gemm", 20), (ADD, 10), ("other_gemm", 20)], 2000, 1900)
    assert reported(trace, PEAK)["trace_flops"] is None


def test_attention_does_no_more_than_its_time_allows(reported):
    """Eight documents in 32,768 tokens, with all of them as `max_seqlen`, in 10 ms."""
    dims = [[32768, 8, 64]] * 3 + [[9], [9]] + [[]] * 7
    types = [BF16] * 3 + ["int"] * 2 + ["Scalar"] * 7
    values = ["", "", "", "", "", "32768", "32768", "0.", "0.125", "True", "-1", "-1"]
    name = "flash_attn::_flash_attn_varlen_forward"
    report = reported(
        Trace().run(name, dims, FLASH, 10_000, types, **{"Concrete Inputs": values}), PEAK
    )
    least = 4 * 8 * 64 * 8 * 4096 * 4097 / 2 / 1e12
    assert report["mfu_range"] == pytest.approx([least, 1])
    assert "above-peak" not in report["codes"]
