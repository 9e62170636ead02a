"""Decisions as plain functions and classes: no Ray, no asyncio, and the time is passed in."""
