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
    # The ratio is then the baseline over ours, so that more is still better.
    is_a_cost: bool = False

    @property
    def ratio(self) -> float:
        if self.is_a_cost:
            return self.baseline / self.ours
        return self.ours / self.baseline if self.baseline else float("inf")

    @property
    def met(self) -> bool:
        value = self.ours if self.absolute else self.ratio
        least, most = self.at_least, self.at_most
        return (least is None or value >= least) and (most is None or value <= most)

    def __str__(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        bound = ", ".join(f"{sign} {value:.3g}" for sign, value in bounds if value is not None)
        cells = (
            f"{self.case}, {self.unit}",
            f"{self.baseline:.4g}",
            f"{self.ours:.4g}",
            f"{self.ratio:.2f}x" if self.baseline else "-",
            bound + ("" if self.absolute or not bound else "x"),
            "yes" if self.met else "NO",
        )
        return f"| {' | '.join(cells)} |"
