"""`make gpu-check`: runs flopsight's GPU paths on one card. See docs/development.md.

`cases.py` lists what is run, `jobs/` holds the training scripts, and `workload.py` derives their
FLOPs by hand. The check itself imports neither torch nor flopsight, so it outlives their crashes.
"""
