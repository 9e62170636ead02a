"""Decisions only: no Ray, no event loop, and the time is passed in."""
