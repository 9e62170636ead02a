"""A running mean that favours recent values."""


class Recent:
    """The mean of roughly the last `memory` values."""

    def __init__(self, memory: int = 200) -> None:
        self.count = 0
        self.mean = 0.0
        self._memory = memory

    def add(self, value: float) -> None:
        self.count += 1
        self.mean += (value - self.mean) / min(self.count, self._memory)
