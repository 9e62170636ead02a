"""Serves a real model with and without `import serve_ext`, and compares the two under load."""

import asyncio
import statistics
from functools import partial

import testkit  # noqa: F401 (keeps Ray on 127.0.0.1, so it comes first)
from examples import minilm
from testkit import load
from testkit.cluster import Cluster, local_cluster

CLIENTS, WARM_UP_S, SECONDS = 64, 10, 10
VARIANTS = {
    "stock Ray": (False, None),
    "import serve_ext": (True, None),
    "+ length_fn=len": (True, len),
}


async def _load_with_progress(send: load.Send) -> load.Result:
    task = asyncio.create_task(load.closed_loop(send, CLIENTS, SECONDS, WARM_UP_S))
    while not task.done():
        print(".", end="", flush=True)
        await asyncio.wait([task], timeout=1)
    print()
    return task.result()


def _measure(cluster: Cluster, files: tuple[str, str], name: str) -> load.Result:
    plugin, length_fn = VARIANTS[name]
    print(f"{name:<18}", end="", flush=True)
    with cluster.serving(partial(minilm.app, files, length_fn), plugin):
        return load.over_http(cluster.url, minilm.mixed_text, load=_load_with_progress)


def main() -> None:
    print(f"Fetching {minilm.REPOSITORY} (90 MB the first time).", flush=True)
    files = minilm.download()
    print(f"Starting Ray. Each run sends text of mixed length from {CLIENTS} clients.", flush=True)
    with local_cluster() as cluster:
        results = [_measure(cluster, files, name) for name in VARIANTS]

    def sizes(result: load.Result) -> list[int]:
        return [answer["batch"] for answer in result.answers] or [0]

    rows = {
        "requests a second": lambda result: result.rate,
        "median latency, ms": lambda result: result.percentile_ms(50),
        "p99 latency, ms": lambda result: result.percentile_ms(99),
        "mean batch": lambda result: statistics.harmonic_mean(sizes(result)),
        "largest batch": lambda result: max(sizes(result)),
    }
    print(f"\n{'':<20}" + "".join(f"{name:>18}" for name in VARIANTS))
    for label, figure in rows.items():
        print(f"{label:<20}" + "".join(f"{figure(result):>18.1f}" for result in results))
    print(
        f"\nAll three ask for batches of {minilm.BATCH_SIZE}. Padding makes large mixed batches "
        "slow,\nso serve_ext learns a smaller size, unless length_fn lets it group similar texts."
    )


if __name__ == "__main__":
    main()
