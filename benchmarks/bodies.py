"""`python -m benchmarks.bodies [ROUNDS]`: MiniLM behind an ingress, for bodies of 16 texts.

The servers take turns, in an order that is reversed each round.
"""

import statistics
import sys
from collections import defaultdict

import numpy as np
import requests

from benchmarks.compare import TEXTS
from benchmarks.process import running
from benchmarks.report import HEADER, Row
from examples import minilm
from testkit import load
from testkit.cluster import THROUGHPUT_MODE

TEXTS_IN_A_BODY, CLIENTS = 16, 16
SERVERS = {
    "mosec": ("mosec", {}),
    "lists by hand": ("tuned", {}),
    "serve_ext": ("serve_ext", {}),
    "lists by hand, throughput mode": ("tuned", THROUGHPUT_MODE),
    "serve_ext, throughput mode": ("serve_ext", THROUGHPUT_MODE),
}


def bodies_of(text):
    return lambda number: [text(number * TEXTS_IN_A_BODY + at) for at in range(TEXTS_IN_A_BODY)]


def main() -> int:
    files, rates, sample = minilm.download(), defaultdict(list), bodies_of(minilm.mixed_text)(0)
    expected = minilm.Encoder(files).in_sorted_groups(sample)
    for number in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        for name in list(SERVERS)[:: -1 if number % 2 else 1]:
            kind, variables = SERVERS[name]
            with running("benchmarks.servers", f"{kind}-bodies", files, ["up?"], variables) as url:
                vectors = requests.post(url, json=sample, timeout=60).json()
                if not np.allclose(vectors, expected, atol=1e-4):
                    raise SystemExit(f"{name} returned different vectors.")
                for label, text in TEXTS.items():
                    how = {"clients": CLIENTS, "warm_up_s": 4, "seconds": 8}
                    rate = load.over_http(url, bodies_of(text), **how).rate
                    rates[name, label].append(TEXTS_IN_A_BODY * rate)
    rows = [
        Row(
            f"{label} text, {name} against mosec",
            "texts a second",
            statistics.median(rates["mosec", label]),
            statistics.median(each),
            at_least=1 if name.startswith("serve_ext") else None,
        )
        for (name, label), each in rates.items()
        if name != "mosec"
    ]
    print(HEADER, *rows, sep="\n")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
