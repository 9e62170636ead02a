"""Connects bundles to Ray's routers, proxies and replicas."""
