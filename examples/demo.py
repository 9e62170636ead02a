"""Serves a real model with and without `import serve_ext`, and compares the two under load."""

import asyncio
import statistics
from functools import partial

import testkit  # noqa: F401 (keeps Ray on 127.0.0.1, so it comes first)
from examples import minilm
from testkit import load
from testkit.cluster import Cluster, local_cluster

CLIENTS, WARM_UP_S, SECONDS = 64, 10, 10
# For each kind of text: whether each variant imports the plugin, and how its app differs.
VARIANTS = {
    "short": {
        "stock Ray": (False, {}),
        "without bundles": (True, {"options": {"transport": {"bundle": False}}}),
        "import serve_ext": (True, {}),
    },
    "mixed": {
        "stock Ray": (False, {}),
        "import serve_ext": (True, {}),
        "+ length_fn=len": (True, {"length_fn": len}),
    },
}
TEXTS = {"short": minilm.short_text, "mixed": minilm.mixed_text}


async def _load_with_progress(send: load.Send) -> load.Result:
    task = asyncio.create_task(load.closed_loop(send, CLIENTS, SECONDS, WARM_UP_S))
    while not task.done():
        print(".", end="", flush=True)
        await asyncio.wait([task], timeout=1)
    print()
    return task.result()


def _measure(cluster: Cluster, files: tuple[str, str], text: str, name: str) -> load.Result:
    plugin, differences = VARIANTS[text][name]
    print(f"{f'{text} text, {name}':<30}", end="", flush=True)
    with cluster.serving(partial(minilm.app, files, **differences), plugin):
        return load.over_http(cluster.url, TEXTS[text], load=_load_with_progress)


def _print_table(title: str, results: dict[str, load.Result]) -> None:
    def sizes(result: load.Result) -> list[int]:
        return [answer["batch"] for answer in result.answers] or [0]

    rows = {
        "requests a second": lambda result: result.rate,
        "median latency, ms": lambda result: result.percentile_ms(50),
        "p99 latency, ms": lambda result: result.percentile_ms(99),
        "mean batch": lambda result: statistics.harmonic_mean(sizes(result)),
        "largest batch": lambda result: max(sizes(result)),
    }
    print(f"\n{title:<20}" + "".join(f"{name:>18}" for name in results))
    for label, figure in rows.items():
        print(f"{label:<20}" + "".join(f"{figure(each):>18.1f}" for each in results.values()))


def main() -> None:
    print(f"Fetching {minilm.REPOSITORY} (90 MB the first time).", flush=True)
    files = minilm.download()
    print(f"Starting Ray. Each run sends text from {CLIENTS} clients.", flush=True)
    with local_cluster() as cluster:
        results = {
            text: {name: _measure(cluster, files, text, name) for name in variants}
            for text, variants in VARIANTS.items()
        }
    for text in results:
        _print_table(f"{text.capitalize()} text", results[text])
    print(
        f"\nAll ask for batches of {minilm.BATCH_SIZE}. On short text Serve costs more than the "
        "model, and bundles cut that cost.\nPadding makes large mixed batches slow, so serve_ext "
        "learns a smaller size, unless length_fn\nlets it group similar texts."
    )


if __name__ == "__main__":
    main()
