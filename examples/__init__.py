"""Examples. `python -m examples.demo` runs the demo."""
