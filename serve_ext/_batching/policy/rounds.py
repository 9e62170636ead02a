"""Which model ids run at the same time.

Stock Ray takes one batch of mixed model ids, and runs its parts together in one of the
`max_concurrent_batches` slots. We call that a round. Ours has at least the same model ids, and
gives each a whole batch of its own.
"""

from collections.abc import Collection, Hashable, Iterable

from serve_ext._batching.policy.plan import Item

# Calls that stock would have run by now wait no longer than this share of a run to fill up.
_LONGEST_DELAY_SHARE = 0.05


def companions(
    first: Hashable, waiting: Iterable[tuple[Hashable, Item]], ceiling: int
) -> set[Hashable]:
    """The model ids that may run beside `first`: as many as one batch could hold a call of.

    `waiting` has the oldest call of each group of waiting calls, with its model id.
    """
    sizes: dict[Hashable, float] = {}
    room = float(ceiling)
    for model, call in sorted(waiting, key=lambda each: (each[0] != first, each[1].queued_at)):
        if model not in sizes:
            sizes[model] = size = getattr(call, "size", 1)
            if (room := room - size) < 0:
                del sizes[model]
                break
    return sizes.keys() - {first}


def would_fill_a_batch(groups: Iterable[Collection[Item]], ceiling: int) -> bool:
    """Whether the calls would fill a batch if they could share one, as they do on stock."""
    total = 0.0
    for call in (call for group in groups for call in group):
        if (total := total + getattr(call, "size", 1)) >= ceiling:
            return True
    return False


def hurried_wait_s(wait_s: float, run_s: float | None, concurrency: int) -> float:
    """The wait of calls that stock would have run by now. `run_s` is None before the first run."""
    if concurrency > 1:
        # Waiting would leave the other slots to whichever few calls time out first.
        return 0.0
    return wait_s if run_s is None else min(wait_s, _LONGEST_DELAY_SHARE * run_s)
