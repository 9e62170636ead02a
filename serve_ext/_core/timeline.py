"""Where one request's time goes. A replica keeps this for a sample of its requests."""

# A request may do several of these at once. The moment then counts for the last of them.
PARTS = ("code", "downstream", "load", "batch_queue", "model", "replica")
CODE, DOWNSTREAM, LOAD, BATCH_QUEUE, MODEL, REPLICA = range(len(PARTS))


class Timeline:
    """Its parts add up to the request's time, however its calls overlap."""

    def __init__(self, now: float) -> None:
        self.seconds = [0.0] * len(PARTS)
        self.began_at = self.counted_at = now
        self.has_ended = False
        self._open = [0] * len(PARTS)
        self._part = CODE

    def move(self, before: int, after: int, now: float) -> None:
        """One of its tasks or calls goes from one part to another. Each begins and ends in CODE."""
        if self.has_ended:
            return
        if now > self.counted_at:
            self.seconds[self._part] += now - self.counted_at
            self.counted_at = now
        self._open[before] -= 1
        self._open[after] += 1
        part = max(self._part, after)
        while part > CODE and self._open[part] <= 0:
            part -= 1
        self._part = part

    def end(self, now: float) -> None:
        self.move(CODE, CODE, now)
        self.has_ended = True
