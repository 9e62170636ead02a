"""A running mean that favours recent values."""

_WINDOW = 200


class Recent:
    """The mean of roughly the last 200 values."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.mean += (value - self.mean) / min(self.count, _WINDOW)
