"""What a workload could reach before it runs: its roofline, and what FP8 would gain."""
