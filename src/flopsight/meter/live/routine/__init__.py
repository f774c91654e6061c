"""The short way for a job whose steps are all alike, which keeps the meter's cost low.

`call_log` logs a few numbers for each call, and `step_counting` later counts many steps as one.
"""
