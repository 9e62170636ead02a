"""Multiplexed models: which ones a replica keeps, and where a router sends their requests."""
