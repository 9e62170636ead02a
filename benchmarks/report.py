"""One line of a benchmark's table."""

from dataclasses import dataclass

HEADER = "| Case | Baseline | serve_ext | Ratio | Target | Met |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    case: str
    unit: str
    baseline: float
    ours: float
    # Bounds on the ratio to the baseline, or with `absolute`, on our own figure.
    at_least: float | None = None
    at_most: float | None = None
    absolute: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline if self.baseline else float("inf")

    @property
    def met(self) -> bool:
        value = self.ours if self.absolute else self.ratio
        return value >= self.at_least if self.at_most is None else value <= self.at_most

    def __str__(self) -> str:
        bound = f">= {self.at_least:g}" if self.at_most is None else f"<= {self.at_most:g}"
        cells = (
            f"{self.case}, {self.unit}",
            f"{self.baseline:.4g}",
            f"{self.ours:.4g}",
            f"{self.ratio:.2f}x" if self.baseline else "-",
            bound + ("" if self.absolute else "x"),
            "yes" if self.met else "NO",
        )
        return f"| {' | '.join(cells)} |"
