"""`python -m benchmarks.model_grid [SEEDS]`: placing models on a virtual clock, beside Ray's way.

Each figure is the mean over the seeds. The least is what one cache with all the places would load
if it knew the future.
"""

import logging
import statistics
import sys
from dataclasses import replace

from testkit.model_simulation import CASES, LARGE, Case, Result, run


def mean(case: Case, plugin: bool, seeds: int) -> Result:
    runs = [run(case, plugin, seed) for seed in range(seeds)]
    return Result(*map(statistics.mean, zip(*runs, strict=True)))


def main() -> int:
    logging.disable(logging.WARNING)
    seeds, worse = int(sys.argv[1]) if sys.argv[1:] else 3, 0
    print("| Case | Routers | % that load: stock | Ours | Least | p99 in s: stock | Ours |")
    print("|---|---|---|---|---|---|---|")
    for name, case in (*CASES.items(), ("100 replicas, 10,000 models", LARGE)):
        for routers in 1, 3:
            each, times = replace(case, routers=routers), 1 if case is LARGE else seeds
            stock, ours = mean(each, False, times), mean(each, True, times)
            loads = f"{stock.loads_pct:.1f} | {ours.loads_pct:.1f} | {ours.least_pct:.1f}"
            print(f"| {name} | {routers} | {loads} | {stock.p99_s:.2f} | {ours.p99_s:.2f} |")
            worse += ours.loads_pct > stock.loads_pct or ours.p99_s > stock.p99_s
    return 1 if worse else 0


if __name__ == "__main__":
    sys.exit(main())
