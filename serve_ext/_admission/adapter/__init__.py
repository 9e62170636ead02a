"""The part of this feature that names Ray's internals."""
