"""Batch and run: from a call of a batched function to its answer.

`queue` takes the call, `planner` puts it in a batch by the rules that `tuner` has learned, `runner`
gives the batch a slot, and `executor` calls the handler.
"""
