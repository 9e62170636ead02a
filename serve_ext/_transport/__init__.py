"""Sends many requests to a replica in one actor call, and brings their answers back in groups."""
