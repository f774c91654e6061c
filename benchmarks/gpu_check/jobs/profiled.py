"""Plain training under torch's profiler, whose own formulas count the FLOPs of each matmul."""

from torch.profiler import ProfilerActivity, profile

from gpu_check.jobs.training import Training, read_options

# The profiler has no formula for fused attention. It has some for `mul` and `add`, which MFU omits.
_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def main() -> None:
    training = Training(read_options())
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiler:
        training.run(training.step)
    matmuls = [event for event in profiler.key_averages() if event.key in _MATMULS]
    training.save(profiler_matmul_flops=sum(int(event.flops) for event in matmuls))


if __name__ == "__main__":
    main()
