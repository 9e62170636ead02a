"""Benchmarks, the soak, and the local cluster that the tests and the demo share with them."""

from benchmarks import loopback

# Before anything imports Ray, which reads some of these settings only once.
loopback.confine()
