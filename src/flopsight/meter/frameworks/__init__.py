"""What is particular to a training framework, one module for each.

Nothing here imports a framework. A module acts only if the job has imported its own.
"""
