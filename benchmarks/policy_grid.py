"""`python -m benchmarks.policy_grid`: the pure batching policy on a virtual clock.

Every cost curve meets every kind of arrival, under the defaults and under stock's rules and limit.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor

from testkit.batch_simulation import ARRIVALS, COSTS, DEFAULT_LIMIT, FAULTS, simulate

SEEDS = range(0, 30, 10)


def row(case: tuple[str, str]) -> str:
    cost, arrivals, ratios = {**COSTS, **FAULTS}[case[0]], ARRIVALS[case[1]], []
    for seed in SEEDS:
        ours = simulate(cost, arrivals, seed)
        stock = simulate(cost, arrivals, seed, adaptive=False, limit=DEFAULT_LIMIT)
        failed = 100 * (ours.failed_share - stock.failed_share)
        ratios.append((ours.rate / stock.rate, ours.p99_s / stock.p99_s, failed))
    columns = zip((min, max, max), zip(*ratios, strict=True), strict=True)
    return f"| {' | '.join([*case, *(f'{worst(each):.2f}' for worst, each in columns)])} |"


def main() -> None:
    print(f"The worst of {len(SEEDS)} seeds for each figure.\n")
    print("| Cost | Arrivals | Rate / stock | p99 / stock | More failures, points |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor() as processes:
        for line in processes.map(row, itertools.product([*COSTS, *FAULTS], ARRIVALS)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
