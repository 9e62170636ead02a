"""Measures load and capacity, and autoscales on them where that is asked for."""
