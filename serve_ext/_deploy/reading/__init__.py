"""Reads a deployment's source to see whether it is plain, so that its limit may be raised.

In an `async def`, the code between two waits never overlaps with another request's. So more
requests at once change only what is held across a wait. A deployment is plain if its requests hold
nothing there but themselves and their batches' arguments and results.

`verdict.py` is the way in. It judges a `Code`, which `live.py` makes from a class for a deploy, and
which the checker makes from a file that it does not run.
"""
