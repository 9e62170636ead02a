"""Admit: how many requests a replica holds, from which routers, and at what work."""
