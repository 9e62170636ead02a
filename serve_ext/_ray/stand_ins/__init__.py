"""Shorter ways through Serve's own bookkeeping, for the requests of apps that have the plugin.

Each module does the work of a function of Ray's in its place. So each is a part of its own, which
runs only where that function has a verified fingerprint.
"""
