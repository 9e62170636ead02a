"""Reads how a request ended from Ray's result of it, whatever its protocol and transport."""
