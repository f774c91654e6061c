"""The hooks in torch and transformers by which the meter sees what a job does."""
