"""How reports spell out MFU and its relatives, and name a way of counting FLOPs."""

MFU = "Model FLOPS Utilization"
HFU = "Hardware FLOPS Utilization"
OFU = "Overall FLOP Utilization"
MBU = "Model Bandwidth Utilization"
_COUNTS = {
    "exact": "exact FLOP count",
    "unmasked": "unmasked FLOP count",
    "given": "the job's own FLOP count",
    "6nd": "6ND rule",
    "palm": "PaLM's FLOP count",
}


def count_name(convention: str | None) -> str:
    return _COUNTS.get(convention or "", f"{convention}'s FLOP count")
