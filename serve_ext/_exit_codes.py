"""What the `serve-ext` command exits with."""

FINE, FAULTS, INCOMPLETE = 0, 1, 2
