"""What only the record of a meter needs: its ranks, warm-up, pace, components and telemetry."""
