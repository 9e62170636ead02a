"""Whether a full batch should start before the last one's callers get their answers.

Serve spends about a millisecond of the event loop on each answer. A model that runs off the loop
would idle meanwhile, so it is started first. A model that runs on the loop must not be: the
answers would wait for its whole run.
"""

# The answers are held this long, so that the model's thread need not fight them for the GIL.
_HEAD_START_S = 0.003
_HEAD_START_SHARE = 0.05
# Answers that waited for this share of a run were held up by the handler.
_HELD_UP_SHARE = 0.5
# Each time in a row that they were, more batches go by before the next try.
_REST_GROWTH = 4
_LONGEST_REST = 1024


def head_start_s(run_s: float) -> float:
    return min(_HEAD_START_S, _HEAD_START_SHARE * run_s)


class OverlapBackoff:
    """Backs off from a handler that awaits something and then blocks the loop."""

    def __init__(self) -> None:
        self._rest = 0
        self._rest_left = 0

    def may_try(self) -> bool:
        """Ask once for each batch."""
        self._rest_left -= 1
        return self._rest_left < 0

    def tried(self, held_s: float, run_s: float, overtaken: bool) -> None:
        """`overtaken`: the next batch had ended before the answers were well on their way."""
        held_up = overtaken or held_s > _HELD_UP_SHARE * run_s
        rest = min(max(1, self._rest) * _REST_GROWTH, _LONGEST_REST)
        self._rest = self._rest_left = rest if held_up else 0
