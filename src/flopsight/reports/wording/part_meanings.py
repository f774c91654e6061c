"""What each part of the waterfall is, in a sentence for someone who has not read the manual."""

from flopsight.core.kernel_classes import ATTENTION, MATMUL
from flopsight.reports import waterfall_parts as parts

PART_MEANINGS = {
    "start-up": "The time before the first step. Its share shrinks as a run gets longer.",
    "compilation": "The time in which the job compiles its model.",
    "warm-up": "What the first steps take beyond a steady step's time.",
    "data": "The training loop waits for its next batch.",
    "checkpoint": "Training pauses while a checkpoint is saved.",
    "evaluation": "Training pauses while the model is evaluated.",
    parts.OTHER_PHASES: "Phases outside the steps that the job has named itself.",
    "stall": "What a few steps take beyond a steady step's time, for no known reason.",
    "between-steps": "Time between the log's lines that the framework's own timer leaves out.",
    "restart": "The time between one start of the run and the next.",
    "profiler": "The time that recording and saving a profile adds.",
    "meter": "The meter's own work: measuring a CPU's peak, and watching a few steps' operators.",
    "shutdown": "The time after the last step.",
    parts.GENERATION: "Generation inside a step, less the time that its FLOPs need at the peak.",
    parts.FROZEN: "Teachers and other frozen models, less the time that their FLOPs need.",
    parts.DATA: "No kernel runs, and a DataLoader is fetching.",
    parts.LAUNCH: "No kernel runs, because the host has not launched the next one yet.",
    parts.SYNC: "No kernel runs, because the host waited for the device and then fell behind.",
    parts.OTHER_IDLE: "No kernel runs, and no late launch explains it.",
    parts.BUBBLE: "A pipeline stage waits for its neighbours.",
    parts.WAIT: "A collective waits for its slowest rank. This is the mean over the ranks.",
    **dict.fromkeys(parts.COMM.values(), "Collectives transfer data, and no compute hides them."),
    **dict.fromkeys(
        parts.MEMORY.values(), "Kernels that read and write memory, and do no work that MFU counts."
    ),
    parts.UNFUSED_ATTENTION: "Kernels that write and read attention's scores, less the time that "
    "their FLOPs need.",
    parts.LARGE_LOGITS: "Kernels that pass over the logits, which a fused loss would not write.",
    parts.MISALIGNED_MATMUL: "Matmuls whose rows are not a multiple of 16 bytes, less the time "
    "that their FLOPs need.",
    parts.COPIES: "Only a copy or a memset runs.",
    parts.GRAPHS: "CUDA graphs whose kernels the profiler did not record.",
    parts.RECOMPUTE: "The backward pass runs parts of the forward pass again, to save memory.",
    parts.OPTIMIZER: "The optimizer's own matmuls, such as Muon's, which MFU does not count.",
    parts.PADDING: "Kernels work on padding. Its time is taken to be its share of the positions.",
    **dict.fromkeys(
        parts.BELOW_PEAK.values(),
        "What these kernels take beyond the time that their FLOPs need at the ceiling, the best "
        "rate that the device sustains.",
    ),
    parts.UNREACHABLE: "Even the best matmul does not sustain the datasheet's peak, because of the "
    "device's power limit and clocks.",
    parts.UNEXPLAINED: "Time whose cause the evidence does not show.",
    MATMUL: "Matmul kernels run. Their FLOPs or the peak are not known.",
    ATTENTION: "Attention kernels run. Their FLOPs or the peak are not known.",
    parts.MODEL: "The time that the model's FLOPs would take at the peak.",
}
