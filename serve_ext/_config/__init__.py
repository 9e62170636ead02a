"""Knows which keys Serve's configs have, and warns of those that Ray ignores."""
