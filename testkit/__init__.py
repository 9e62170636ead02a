"""A local cluster, apps and load, shared by the tests, the benchmarks and the examples."""

from testkit import loopback

# Before anything imports Ray, which reads some of these settings only once.
loopback.confine()
