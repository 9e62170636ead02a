"""python -m testkit.differential [--waves N] FIRST_SEED LAST_SEED"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

from testkit.cluster import observed_cluster
from testkit.differential import holding
from testkit.differential.compare import compare


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--waves", type=int, default=8)
    given, differences = parser.parse_args(), 0
    with observed_cluster() as cluster:
        # Some results are unreadable on purpose.
        logging.getLogger("ray._private.serialization").disabled = True
        cluster.start_serve_with_grpc()
        for seed in range(given.first, given.last + 1):
            start, report = time.monotonic(), compare(cluster, seed, given.waves)
            with tempfile.TemporaryDirectory() as folder:
                report.differences.extend(
                    holding.differences(cluster, holding.draw(seed), Path(folder))
                )
            differences += len(report.differences)
            counts = f"{report.requests} requests, {report.bundled} calls in bundles"
            counts += f", {time.monotonic() - start:.0f} s"
            print(f"Seed {seed}: {counts}, {len(report.differences)} differences", flush=True)
            for difference in report.differences:
                print(" ", difference, flush=True)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
