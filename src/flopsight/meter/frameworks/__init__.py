"""What is particular to a training framework. docs/development.md says where each is wired in.

Nothing here imports a framework. A module acts only if the job has imported its own.
"""
