"""`serve-ext tune`: the settings and the replicas that meet a target for latency and rate."""
