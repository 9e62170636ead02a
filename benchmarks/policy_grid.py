"""`python -m benchmarks.policy_grid`: the pure batching policy on a virtual clock.

Every cost curve meets every kind of arrival, under the tuned policy, under stock's rules and
limit, and under each fixed size and wait.
"""

import itertools

from testkit.batch_simulation import ARRIVALS, COSTS, WAIT_S, Arrivals, Cost, simulate


def compare(cost: Cost, arrivals: Arrivals, seed: int) -> tuple[float, float, float, float]:
    """Throughput and p99 as ratios to stock's, then to the best fixed setting's."""
    ours, stock = simulate(cost, arrivals, seed), simulate(cost, arrivals, seed, False, limit=5)
    fixed = [
        simulate(cost, arrivals, seed, False, ceiling, wait_s)
        for ceiling in (1, 2, 4, 8, 16, 32)
        for wait_s in (0, WAIT_S)
    ]
    return (
        ours.rate / stock.rate,
        ours.p99_s / stock.p99_s,
        ours.rate / max(each.rate for each in fixed),
        ours.p99_s / min(each.p99_s for each in fixed),
    )


def main() -> None:
    print("The worst of 5 seeds for each figure.\n")
    print("| Cost | Arrivals | Rate / stock | p99 / stock | Rate / best fixed | p99 / best fixed |")
    print("|---|---|---|---|---|---|")
    for (curve, cost), (pattern, arrivals) in itertools.product(COSTS.items(), ARRIVALS.items()):
        columns = zip(*(compare(cost, arrivals, 10 * seed) for seed in range(5)), strict=True)
        worst = [pick(column) for pick, column in zip((min, max, min, max), columns, strict=True)]
        print(
            f"| {curve} | {pattern} | {' | '.join(f'{ratio:.2f}' for ratio in worst)} |", flush=True
        )


if __name__ == "__main__":
    main()
