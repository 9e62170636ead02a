"""Finds a replica with a free slot for each request, or waits for one."""
