"""Metering a job that never calls the meter, as `run` and the callbacks do."""
