"""litgpt's output. A line times one micro-batch, and `(step)` marks one that ends a step."""

import numpy as np

from flopsight.core.finding_codes import Code
from flopsight.sources.logs.header import LogHeader
from flopsight.sources.logs.log import LoggedSettings
from flopsight.sources.logs.step_lines import NUMBER, TIMESTAMP, LineField, LogFormat, Rows


def describe(header: LogHeader) -> LoggedSettings:
    return LoggedSettings(
        name=header.value("model_name"),
        params=header.find_int(r"Total parameters: ([\d,]+)"),
        seq_len=header.size("max_seq_length", "block_size"),
        sequences=header.size("global_batch_size"),
        micro_batch=header.size("micro_batch_size"),
    )


def _time_of_whole_steps(rows: Rows) -> Rows:
    """A step takes the mean time of its micro-batches that are printed, times their number."""
    if not rows.keys() >= {"iteration", "step", "iteration_s"}:
        return rows
    iterations, times_s = rows.pop("iteration"), rows.pop("iteration_s")
    ends = np.flatnonzero(rows["step"] > 0)
    if len(ends):
        firsts = np.append(0, ends[:-1] + 1)
        mean_s = np.add.reduceat(times_s[: ends[-1] + 1], firsts) / (ends + 1 - firsts)
        rows["step_s"] = np.full(len(times_s), np.nan)
        rows["step_s"][ends] = mean_s * np.rint(iterations[ends] / rows["step"][ends])
    return rows


STEPS = LogFormat(
    name="litgpt",
    marker="| iter time: ",
    fields=(
        LineField("iteration", r"\| iter (\d{1,15}) step "),
        LineField("step", r" step (\d{1,15}) \|[^\n]{0,200} ms \(step\)"),
        LineField("iteration_s", rf"iter time: {NUMBER} ms", 1e-3),
        TIMESTAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    start_texts=("Time to instantiate model", "Number of trainable parameters"),
    evaluation_texts=("val time: ",),
    checkpoint_texts=("Saving checkpoint to",),
    derive=_time_of_whole_steps,
    findings=(
        Code.PARTIAL_TIMER.info(
            message="litgpt times single micro-batches, without data loading. If it prints only "
            "the last one of each step, the optimizer's time is counted once per micro-batch.",
            action="`flopsight run` times whole steps.",
        ),
    ),
)
