"""Training logs and exports of metrics, read in flat memory."""
