"""The metrics of a live inference server."""
