"""Everything that names Ray's internals.

`targets` lists what we need of Ray, and `extensions` puts one wrapper on each function. A request
meets them in `proxy`, `router`, `replica` and `batching`.
"""
