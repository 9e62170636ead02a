"""Starts the `serve-ext` command without activating the plugin, which imports all of Serve."""

import importlib.util
import sys


def main() -> int:
    if "serve_ext" not in sys.modules and (spec := importlib.util.find_spec("serve_ext")):
        # Its modules can now be imported, though its `__init__` has not run.
        sys.modules["serve_ext"] = importlib.util.module_from_spec(spec)
    from serve_ext._cli import main as run

    return run()
