"""`serve_ext.map`: a list's items, a window at a time."""
