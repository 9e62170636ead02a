"""Measures the memory that a batch takes, as the kernel ends a process that takes too much."""

import sys
import threading

import psutil

_SAMPLED_EVERY_S = 0.005


class PeakMemory:
    """How far this process's resident memory rises, from when this is made until `stop`."""

    def __init__(self) -> None:
        self._process, self._is_over = psutil.Process(), threading.Event()
        self._before = self._peak = self._process.memory_info().rss
        self._highest_before = _highest_ever()
        threading.Thread(target=self._sample, name="serve_ext_memory", daemon=True).start()

    def stop(self) -> int:
        self._is_over.set()
        # The kernel's own record misses no brief peak, but shows only one that is the highest yet.
        highest = _highest_ever()
        peak = max(self._peak, highest if highest > self._highest_before else 0)
        return max(peak, self._process.memory_info().rss) - self._before

    def _sample(self) -> None:
        while not self._is_over.wait(_SAMPLED_EVERY_S):
            self._peak = max(self._peak, self._process.memory_info().rss)


def _highest_ever() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
