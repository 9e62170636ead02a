"""The adapter layer: the only package that names Ray's internals."""
