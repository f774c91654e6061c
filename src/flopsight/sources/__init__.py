"""Reading the evidence of a job: records, logs, profiles, counters and servers."""
