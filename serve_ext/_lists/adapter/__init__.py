"""What a list can be mapped over: a batched function, or a handle."""
