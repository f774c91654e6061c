"""The document of `fp8`: four questions, each with its answer and evidence."""

from flopsight.reports.document import Block, Document, Facts, Paragraph
from flopsight.reports.results.inference import Fp8Report
from flopsight.reports.wording.findings import plain_document
from flopsight.reports.wording.terms import MFU


def document(fp8: Fp8Report) -> Document:
    questions = [
        ("hardware", "Does the hardware execute FP8?", fp8.hardware),
        ("software", "Is there a software path?", fp8.software),
        ("accuracy", "Does accuracy hold?", fp8.accuracy),
        ("memory", "Does the memory save a device?", fp8.memory),
    ]
    headline = "FP8: " + ", ".join(f"{topic} {reply.answer}" for topic, _, reply in questions)
    blocks: list[Block] = [
        Paragraph(f"For {fp8.model or 'a model of this size'} on {fp8.device_name}.")
    ]
    for _, question, reply in questions:
        blocks.append(Paragraph(f"{question} {reply.answer.capitalize()}.", "bold"))
        blocks.append(Facts([("", line) for line in reply.evidence]))
    trap = (
        f"Where FP8's peak is {fp8.peak_ratio:.3g} times that of 16 bits, a speed-up of "
        f"{fp8.speedup:g} times makes {MFU} (MFU) {fp8.mfu_ratio:.2f} of what it was. "
        "So judge by tokens per second."
    )
    return plain_document(headline, [*blocks, Paragraph(trap)], fp8.findings)
