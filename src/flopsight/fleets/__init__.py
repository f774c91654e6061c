"""Every job of a cluster, from Prometheus."""
