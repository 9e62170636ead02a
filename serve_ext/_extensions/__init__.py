"""The built-in extensions, each a list of hooks. `setup.cfg` registers them."""
