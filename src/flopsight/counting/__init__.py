"""From a config or a module to a ledger of FLOPs. Only `tracer` needs torch."""
