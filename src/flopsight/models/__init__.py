"""From a config to a ledger of FLOPs, without torch."""
