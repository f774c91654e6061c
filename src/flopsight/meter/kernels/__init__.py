"""Kernel libraries whose work torch's own operators do not show, one module for each.

Nothing here imports such a library. A module acts only once the job has imported its own.
"""
