"""`python -m benchmarks.compare`: a real model through Ray, the plugin, mosec and LitServe."""

import argparse
import asyncio
import os
import statistics
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.process import running
from examples import minilm
from testkit import load
from testkit.cluster import THROUGHPUT_MODE
from testkit.loopback import ROOT

SERVERS = {
    "Ray, defaults": ("stock", {}),
    "Ray, hand-tuned": ("tuned", {}),
    "serve_ext": ("serve_ext", {}),
    "Ray, defaults, throughput mode": ("stock", THROUGHPUT_MODE),
    "Ray, hand-tuned, throughput mode": ("tuned", THROUGHPUT_MODE),
    "serve_ext, throughput mode": ("serve_ext", THROUGHPUT_MODE),
    "mosec": ("mosec", {}),
    "LitServe": ("litserve", {}),
}
TEXTS = {"short": minilm.short_text, "mixed": minilm.mixed_text}
LOADS = {
    "1 client, median ms": {"clients": 1, "warm_up_s": 1, "seconds": 1.5},
    "20 req/s, median ms": {"load": load.fixed_rate, "rate": 20, "warm_up_s": 0.5, "seconds": 2.5},
    "64 clients, req/s": {"clients": 64, "warm_up_s": 2, "seconds": 10},
}
Figures = dict[tuple[str, str, str], list[float]]


async def _vectors(url: str) -> list[list[float]]:
    async with load.http(url, minilm.mixed_text) as send:
        return [answer["vector"] for answer in await asyncio.gather(*map(send, range(20)))]


def _reserve_a_core() -> int:
    """Keeps this process, and all that it starts, off one core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        raise SystemExit("--own-core needs Linux and two cores. Run without it.")
    os.sched_setaffinity(0, cores[1:])
    return cores[0]


def measure(names: list[str], rounds: int, own_core: bool = False) -> Figures:
    files, figures = minilm.download(), defaultdict(list)
    arguments = [*files, str(_reserve_a_core())] if own_core else [*files]
    encoder = minilm.Encoder(files)
    expected = [encoder([minilm.mixed_text(number)])[0] for number in range(20)]
    for number in range(rounds):
        for name in names if number % 2 == 0 else names[::-1]:
            kind, variables = SERVERS[name]
            with running("benchmarks.servers", kind, arguments, "ready?", variables) as url:
                if not np.allclose(asyncio.run(_vectors(url)), expected, atol=1e-4):
                    raise SystemExit(f"{name} returned different vectors.")
                for text, body in TEXTS.items():
                    for label, how in LOADS.items():
                        result = load.over_http(url, body, **how)
                        figure = result.percentile_ms(50) if "median" in label else result.rate
                        figures[name, text, label].append(figure)
            latest = [round(values[-1]) for key, values in figures.items() if key[0] == name]
            print(f"round {number + 1} of {rounds}, {name}: {latest}", file=sys.stderr, flush=True)
    return figures


def print_tables(names: list[str], figures: Figures) -> None:
    def cell(values: list[float]) -> str:
        return f"{statistics.median(values):.0f} ({min(values):.0f}-{max(values):.0f})"

    for text in TEXTS:
        print(f"\n| {text.capitalize()} text | {' | '.join(LOADS)} |\n|---|---|---|---|")
        for name in names:
            print(f"| {name} | {' | '.join(cell(figures[name, text, label]) for label in LOADS)} |")


def draw(names: list[str], figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    colours = ["#1565c0" if name.startswith("serve_ext") else "#9e9e9e" for name in names]
    for text, axes in zip(TEXTS, figure.subplots(1, 2, sharex=True, sharey=True), strict=True):
        runs = np.array([figures[name, text, "64 clients, req/s"] for name in names])
        medians = np.median(runs, axis=1)
        spread = [medians - runs.min(axis=1), runs.max(axis=1) - medians]
        axes.bar_label(axes.barh(names, medians, xerr=spread, color=colours), fmt="%.0f", padding=3)
        axes.set(title=f"{text.capitalize()} text", xlabel="requests a second, 64 clients")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 11), metavar="1..10")
    parser.add_argument("--only", action="append", choices=SERVERS, metavar="SERVER")
    parser.add_argument("--own-core", action="store_true", help="give the model a core to itself")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "comparison.png")
    arguments = parser.parse_args()
    names = []
    for name in arguments.only or SERVERS:
        kind = SERVERS[name][0]
        if kind in ("mosec", "litserve") and not find_spec(kind):
            print(f'Leaving {name} out: it needs the "compare" extra.', file=sys.stderr)
        else:
            names.append(name)
    figures = measure(names, arguments.rounds, arguments.own_core)
    print_tables(names, figures)
    if not (arguments.only or arguments.own_core) and find_spec("matplotlib"):
        draw(names, figures, arguments.chart)


if __name__ == "__main__":
    main()
