"""Each cause that a profile names: a planted case that fires, and a healthy one that does not."""

import pytest
from support.fake_traces import (
    ADD,
    ALL_REDUCE,
    GEMM,
    SEND_RECV,
    Trace,
    action,
    finding,
    first_fix,
    simple,
)

SOFTMAX = "void at::native::cunn_SoftMaxForward<8, c10::BFloat16, float>"
FLASH = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>"
H100_PEAK = 989.4e12


def matmul(trace, m, k, n, efficiency=0.7, kernel=GEMM, **more):
    micros = 2 * m * k * n / H100_PEAK / efficiency * 1e6
    return trace.run("aten::mm", [[m, k], [k, n]], kernel, micros, **more)


def trained(trace):
    return trace.op("autograd::engine::evaluate_function: MmBackward0", 9, 9.5)


def share_of(report, code):
    return next(fix["share"] for fix in report["fixes"] if fix["code"] == code)


def written_out_attention(length=2048, softmax=("aten::_softmax",)):
    trace = Trace().run("aten::bmm", [[32, length, 64], [32, 64, length]], GEMM, 200)
    for name in softmax:
        kernel = SOFTMAX if "softmax" in name else ADD
        trace.run(name, [[2, 16, length, length]], kernel, 600 / len(softmax))
    trace.run("aten::bmm", [[32, length, length], [32, length, 64]], GEMM, 200)
    return trace.run("aten::mm", [[8192, 5632], [5632, 8192]], GEMM, 1000)


@pytest.mark.parametrize("softmax", [["aten::_softmax"], ["aten::sub", "aten::exp", "aten::div"]])
def test_scores_that_go_through_memory_are_unfused_attention(softmax, reported):
    report = reported(written_out_attention(softmax=softmax))
    assert first_fix(report) == "unfused-attention"
    # Its kernels take half of the time, of which their FLOPs need some at the ceiling.
    needed_s = 2 * (2 * 32 * 2048 * 2048 * 64) / 786e12
    assert share_of(report, "unfused-attention") == pytest.approx(
        0.5 - needed_s / report["window_s"], rel=1e-3
    )
    assert "2048×2048" in finding(report, "unfused-attention")
    assert "SDPA" in action(report, "unfused-attention")
    assert not {"memory-bound", "slow-matmul"} & set(report["codes"])


def test_a_job_that_calls_sdpa_is_not_told_to(reported):
    trace = written_out_attention().op("aten::_scaled_dot_product_attention_math", 0, 0.035)
    assert "math backend" in action(reported(trace), "unfused-attention")


def test_batched_experts_and_a_router_are_no_attention(reported):
    trace = Trace().run("aten::_softmax", [[4096, 8]], SOFTMAX, 300)
    trace.run("aten::bmm", [[8, 512, 256], [8, 256, 1024]], GEMM, 300)
    trace.run("aten::silu", [[8, 512, 1024]], ADD, 300)
    trace.run("aten::bmm", [[8, 512, 1024], [8, 1024, 256]], GEMM, 300)
    assert "unfused-attention" not in reported(trace)["codes"]


@pytest.mark.parametrize(("kernel", "fires"), [(GEMM, True), (FLASH, False)])
def test_without_shapes_a_softmax_in_every_layer_is_attentions(kernel, fires, reported):
    trace = Trace().step(0, 1200)
    for layer in range(6):
        trace.kernel(kernel, 200 * layer, 200 * layer + 150).kernel(
            SOFTMAX, 200 * layer + 150, 200 * layer + 200
        )
    assert ("unfused-attention" in reported(trace)["codes"]) == fires


def with_head(vocabulary, loss_micros):
    trace = matmul(Trace(), 8192, 4096, 16384)
    trace.run("aten::silu", [[8192, 16384]], ADD, 100)
    matmul(trace, 8192, 1024, vocabulary)
    trace.run("aten::_to_copy", [[4, 2048, vocabulary]], ADD, loss_micros / 2)
    return trace.run("aten::_log_softmax", [[8192, vocabulary]], SOFTMAX, loss_micros / 2)


def test_large_logits_call_for_a_fused_loss(reported):
    report = reported(trained(with_head(131072, 2000)))
    assert share_of(report, "large-logits") == pytest.approx(2000e-6 / report["window_s"])
    assert "8192×131072" in finding(report, "large-logits")
    assert "Fuse the head and the loss" in action(report, "large-logits")
    assert "logits_to_keep" in action(reported(with_head(131072, 2000)), "large-logits")


def test_small_or_fused_logits_are_healthy(reported):
    assert "large-logits" not in reported(trained(with_head(32000, 40)))["codes"]
    fused = trained(with_head(131072, 2000)).op("LigerFusedLinearCrossEntropyFunction", 0, 1)
    assert "large-logits" not in reported(fused)["codes"]


@pytest.mark.parametrize(
    ("m", "k", "n", "padding"),
    [(8192, 768, 50257, "50257 to 50304"), (8192, 4099, 4096, "4099 to 4160")],
)
def test_a_misaligned_matmul_gets_its_padded_size(m, k, n, padding, reported):
    report = reported(matmul(Trace(), m, k, n, efficiency=0.15))
    assert padding in action(report, "misaligned-matmul")
    assert report["fixes"][0]["seconds"] == pytest.approx(0.75 * report["window_s"], rel=1e-3)
    assert "slow-matmul" not in report["codes"]


def test_sizes_that_lose_nothing_are_not_misaligned(reported):
    odd_tokens = matmul(matmul(Trace(), 4099, 1024, 2048, 0.2), 1024, 4099, 2048, 0.2)
    fast = matmul(Trace(), 8192, 768, 50257)
    fp32 = matmul(Trace(), 8192, 768, 50257, 0.02, "ampere_sgemm_128x64_tn", types=["float"] * 2)
    for trace in (odd_tokens, fast, fp32):
        assert "misaligned-matmul" not in reported(trace)["codes"]


@pytest.mark.parametrize(("alignment", "fires"), [(1, True), (8, False)])
def test_without_shapes_a_kernels_name_shows_misalignment(alignment, fires, reported):
    name = f"cutlass_80_tensorop_bf16_s16816gemm_bf16_128x128_32x4_tn_align{alignment}"
    assert ("misaligned-matmul" in reported(Trace().kernel(name, 0, 100))["codes"]) == fires


def with_pause(pause_micros, frames=True):
    """Two matmuls of 10 ms, with a pause of the host between them."""
    resumes = 10_000 + pause_micros
    trace = (
        Trace().step(0, resumes + 10_000).mm(0, 10_000, 0).mm(resumes, resumes + 10_000, resumes)
    )
    if frames:
        trace.frame("train.py(10): main", -50, resumes + 10_000)
        trace.frame("train.py(88): log_images", 9000, resumes - 10)
        trace.frame("<built-in function encode>", 9500, resumes - 20)
        trace.frame("threading.py(359): wait", 0, resumes + 10_000, tid=101)
    return trace


def test_one_long_gap_names_the_function_in_it(reported):
    report = reported(with_pause(30_000))
    assert first_fix(report) == "idle-gap"
    assert "launch-bound" not in report["codes"]
    assert report["idle_gaps"] == [
        {
            "rank": 0,
            "start_s": 0.01,
            "seconds": 0.03,
            "part": "idle-launch",
            "role": None,
            "in_window": True,
            "host": "train.py(88): log_images",
            "stack": ["train.py(88): log_images", "<built-in function encode>"],
        }
    ]
    assert "train.py(88): log_images" in finding(report, "idle-gap")
    assert "torch.compile" not in action(report, "idle-gap")


def test_a_gap_with_no_stack_asks_for_one(reported):
    assert "Python's stack" in action(reported(with_pause(30_000, frames=False)), "idle-gap")


def launch_bound(kernel=ADD):
    trace = Trace().step(0, 20_000)
    for n in range(200):
        trace.kernel(kernel, 100 * n + 80, 100 * n + 100, at=100 * n + 80)
    return trace


def test_short_gaps_are_no_idle_gap(reported):
    assert "idle-gap" not in reported(with_pause(300))["codes"]
    assert reported(launch_bound())["codes"].count("launch-bound") == 1
    assert "idle-gap" not in reported(launch_bound())["codes"]


def test_launch_advice_leaves_out_what_the_job_does(reported):
    assert "torch.compile" in action(reported(launch_bound()), "launch-bound")
    compiled = action(reported(launch_bound("triton_poi_fused_add_0")), "launch-bound")
    assert "torch.compile" not in compiled
    assert "CUDA graphs" in compiled
    replayed = launch_bound().replay([(ADD, 10)], 20_000, 19_990)
    assert "Capture the rest" in action(reported(replayed), "launch-bound")


def test_only_training_with_a_plain_optimizer_is_told_to_fuse_it(reported):
    def advice(optimizer=None):
        trace = Trace().run("aten::mul", [[4096, 4096]], ADD, 500)
        if optimizer:
            trained(trace).add("user_annotation", "Optimizer.step#AdamW.step", 0.02, 0.03)
            trace.run(optimizer, [], ADD, 200)
        return action(reported(trace), "memory-bound")

    assert "a fused optimizer" in advice("aten::_foreach_addcdiv_")
    assert "optimizer" not in advice("aten::_fused_adamw_") + advice()


@pytest.mark.parametrize(("dtype", "told"), [("float", True), ("c10::BFloat16", False)])
def test_only_a_wide_matmul_is_told_to_use_16_bits(dtype, told, reported):
    trace = matmul(Trace(), 512, 4096, 4096, 0.01, "gemm", types=[dtype] * 2)
    assert ("16 bits" in action(reported(trace), "slow-matmul")) == told


def with_collective(micros, name="allreduce", elements=50_000_000, rank=0, ranks=8, late=0):
    """A step of 1,000 us, and then a collective of 100 MB."""
    args = {"Collective name": name, "In msg nelems": elements, "Out msg nelems": elements}
    args |= {"Group size": ranks, "dtype": "BFloat16", "Process Group Name": "0"}
    kernel = SEND_RECV if name == "all_to_all" else ALL_REDUCE
    trace = trained(simple(rank, ranks))
    return trace.kernel(kernel, 1000 + late, 1000 + late + micros, at=8, **args)


@pytest.mark.parametrize(
    ("name", "factor"),
    [("allreduce", 14 / 8), ("_allgather_base", 7 / 8), ("all_to_all", 7 / 8), ("broadcast", 1)],
)
def test_bus_bandwidth_is_that_of_nccl_tests(name, factor, reported):
    (collective,) = reported(with_collective(500, name))["collectives"]
    assert collective["bus_bytes_per_s"] == pytest.approx(factor * 100e6 / 500e-6)
    assert [(size["bytes"], size["group_size"]) for size in collective["messages"]] == [(100e6, 8)]


def test_a_collective_far_below_its_link_is_slow(reported):
    report = reported(with_collective(10_000))
    assert first_fix(report) == "slow-collective"
    assert "17.5 GB/s" in finding(report, "slow-collective")
    assert "450 GB/s" in finding(report, "slow-collective")
    assert "exposed-communication" not in report["codes"]


@pytest.mark.parametrize(
    "trace",
    [with_collective(500), with_collective(200, elements=1000), with_collective(5000, ranks=64)],
    ids=["near its link", "small", "between nodes"],
)
def test_other_collectives_are_only_exposed(trace, reported):
    assert {"exposed-communication", "slow-collective"} & set(reported(trace)["codes"]) == {
        "exposed-communication"
    }


def test_a_wait_for_a_late_rank_is_not_in_the_bandwidth(cli, tmp_path):
    with_collective(10_000, ranks=2).save(tmp_path)
    with_collective(400, rank=1, ranks=2, late=9600).save(tmp_path)
    report = cli("report", tmp_path)
    assert report["collectives"][0]["bus_bytes_per_s"] == pytest.approx(100e6 / 400e-6)
    assert "slow-collective" not in report["codes"]


def test_a_size_may_come_from_the_call_around_the_launch(reported):
    trace = simple(0, 4).kernel("ncclDevKernel_Generic", 1000, 2000, at=8)
    shard = {"Input Dims": [[1_000_000]], "Input type": ["float"]}
    trace.add("user_annotation", "nccl:_all_gather_base", 7, 9, **shard)
    assert reported(trace)["collectives"][0]["bus_bytes_per_s"] == pytest.approx(3 * 4e6 / 1e-3)


def test_communication_advice_fits_the_job(reported):
    def advice(name, sign):
        return action(reported(with_collective(500, name).op(sign, 0, 1)), "exposed-communication")

    assert "buckets" in advice("allreduce", "forward")
    assert "buckets" not in advice("allreduce", "DistributedDataParallel.forward")
    assert "experts" in advice("all_to_all", "aten::_grouped_mm_offsets")
    assert "embeddings" in advice("all_to_all", "fbgemm::split_embedding_codegen_lookup")
    assert "experts" not in advice("all_to_all", "forward")


def test_costly_kernels_with_no_count_are_named(reported):
    trace = matmul(Trace(), 1024, 1024, 1024).run("custom::linear", [[8, 8]], "w4a16_gemm", 900)
    report = reported(trace)
    assert "w4a16_gemm" in finding(report, "costly-kernels")
    assert (report["fixes"][0]["seconds"], report["fixes"][0]["mfu_gain"]) == (0, None)
    assert "take 100.0% of the trace" in finding(report, "costly-kernels")
    assert "costly-kernels" not in reported(simple())["codes"]


@pytest.mark.parametrize(("kernel", "fires"), [("ampere_sgemm_128x64_tn", True), (GEMM, False)])
def test_fp32_matmuls_are_named_even_at_their_peak(kernel, fires, reported):
    assert ("fp32-matmuls" in reported(Trace().kernel(kernel, 0, 100))["codes"]) == fires


def test_a_matmul_is_misaligned_in_its_own_dtype_alone(reported):
    trace = matmul(Trace(), 4096, 768, 50257, 0.05, "ampere_sgemm_128x64_tn", types=["float"] * 2)
    report = reported(matmul(trace, 4096, 768, 50257, 0.1))
    # It takes a third of the time, and needs a tenth of that.
    assert share_of(report, "misaligned-matmul") == pytest.approx(0.9 / 3, rel=0.02)
    assert "not a multiple of 8" in finding(report, "misaligned-matmul")


def test_a_kernel_is_in_one_finding(reported):
    trace = Trace().kernel("cutlass_80_tensorop_bf16_s16816gemm_bf16_128x128_tn_align1", 0, 900)
    assert first_fix(reported(trace.kernel(GEMM, 900, 1000))) == "misaligned-matmul"
    assert "costly-kernels" not in reported(trace)["codes"]


@pytest.mark.parametrize(
    ("device", "ranks", "gbs", "fires"),
    [("h100-pcie", 4, 20, False), ("mi300x", 2, 48, False), ("mi300x", 8, 48, True)],
)
def test_a_collective_is_held_to_the_links_that_its_group_has(device, ranks, gbs, fires, reported):
    micros = 2 * (ranks - 1) / ranks * 100e6 / gbs / 1000
    report = reported(with_collective(micros, ranks=ranks), "--device", device)
    assert ("slow-collective" in report["codes"]) == fires


@pytest.mark.parametrize(
    ("micros", "code"), [(10_000, "slow-collective"), (500, "exposed-communication")]
)
def test_tensor_parallelism_is_inside_a_node_of_a_larger_job(micros, code, reported):
    trace = with_collective(micros)
    trace.header["distributedInfo"]["world_size"] = 64
    trace.events[-1]["args"]["Process Group Description"] = "TENSOR_MODEL_PARALLEL_GROUP"
    report = reported(trace)
    assert first_fix(report) == code
    assert "buckets" not in action(report, code)


def test_a_long_gap_on_a_cpu_is_named_too(reported):
    trace = (
        Trace(card=None).step(0, 30_000).op("aten::add", 0, 5000).op("aten::add", 25_000, 30_000)
    )
    assert "save" in finding(reported(trace.frame("train.py(9): save", 5001, 24_999)), "idle-gap")
