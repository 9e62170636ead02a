"""How long a request takes once it has left the queue."""

_MEAN_GAIN, _DEVIATION_GAIN = 1 / 8, 1 / 4


class ServiceTime:
    """TCP's estimator of round trips (Jacobson and Karels, 1988). Both bounds start at 0."""

    def __init__(self) -> None:
        self.is_known = False
        self.least_s = self.most_s = 0.0
        self._mean = self._deviation = 0.0

    def observe(self, seconds: float, completed: bool = True) -> None:
        """Work that failed or was cancelled would have taken at least this long."""
        error = seconds - self._mean
        if error < 0 and not completed:
            return
        if self.is_known:
            self._mean += _MEAN_GAIN * error
            self._deviation += _DEVIATION_GAIN * (abs(error) - self._deviation)
        else:
            self._mean, self._deviation, self.is_known = seconds, seconds / 2, True
        self.least_s = max(0.0, self._mean - 2 * self._deviation)
        self.most_s = self._mean + 4 * self._deviation
