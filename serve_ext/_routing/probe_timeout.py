"""How long to wait for one replica's answer to a probe."""

from serve_ext._core.settings import DeadlineSettings

_HALF_LIFE_S = 10.0


def backoff(options: DeadlineSettings, misses: int) -> float:
    try:
        return min(options.max_s, options.initial_s * float(options.multiplier) ** misses)
    except OverflowError:
        return options.max_s


class ProbeTimeout:
    """Smoothed round trip plus four deviations, as in RFC 6298, fading with time."""

    def __init__(self) -> None:
        self._misses = 0
        self._smoothed = 0.0
        self._deviation = 0.0
        self._sampled_at: float | None = None

    def seconds(self, options: DeadlineSettings, now: float) -> float:
        grown = backoff(options, self._misses)
        if not options.adaptive:
            return grown
        learned = (self._smoothed + 4 * self._deviation) * self._fade(now)
        return min(options.max_s, max(grown, learned))

    def missed(self) -> None:
        self._misses += 1

    def answered(self, options: DeadlineSettings, latency_s: float, late: bool, now: float) -> None:
        if options.adaptive or not late:
            self._misses = 0
        # One long freeze must not take minutes to fade.
        sample = min(latency_s, options.max_s)
        fade = self._fade(now)
        smoothed, deviation = self._smoothed * fade, self._deviation * fade
        # A deviation gain of 1/4 lifts the deadline above any slower sample at once.
        self._deviation = deviation + (abs(sample - smoothed) - deviation) / 4
        self._smoothed = smoothed + (sample - smoothed) / 8
        self._sampled_at = now

    def _fade(self, now: float) -> float:
        if self._sampled_at is None:
            return 0.0
        return float(0.5 ** (max(0.0, now - self._sampled_at) / _HALF_LIFE_S))
