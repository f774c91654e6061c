"""Plain training: fp32 weights, 16-bit autocast, and torch's own fused attention."""

from gpu_check.jobs.training import Training, read_options


def main() -> None:
    training = Training(read_options())
    training.run(training.step)
    training.save()


if __name__ == "__main__":
    main()
