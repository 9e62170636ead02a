"""`python -m benchmarks.soak [--rounds N]`: mixed load on two nodes, while things break."""

import argparse
import sys

from testkit.cluster import local_cluster
from testkit.soak import soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 101), metavar="1..100")
    rounds = parser.parse_args().rounds
    with local_cluster() as cluster:
        cluster.start_serve()
        problems = soak(cluster, rounds)
    print("\n".join(problems) or "The soak passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
