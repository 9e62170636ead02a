"""Checks Serve settings in Python files, which are read with `ast` and never imported."""
