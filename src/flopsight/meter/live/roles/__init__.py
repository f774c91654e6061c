"""Telling a step's work from an evaluation, among the calls that train nothing.

While a step runs, `evidence` notes each such call's stack and a sample of its data. When it has
ended, `assigner` applies the `work_rules`, which compare them with the step's training calls and
with the `call_history` of earlier steps.
"""
