"""One measured figure, and the table that shows many."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_most: float | None = None
    detail: str = ""
    """What the value was made from, such as the two sides of a ratio."""

    @property
    def missed(self) -> bool:
        return self.at_most is not None and self.value > self.at_most


def print_figures(figures: Iterable[Figure]) -> None:
    """Print Markdown table rows: name, value, target, verdict and detail."""
    for figure in figures:
        target = "" if figure.at_most is None else f"≤ {figure.at_most:g}"
        verdict = "**missed**" if figure.missed else "met" if target else ""
        value = f"{figure.value:.0f}" if figure.value >= 100 else f"{figure.value:.3g}"
        cells = [figure.name, f"{value} {figure.unit}", target, verdict, figure.detail]
        print(f"| {' | '.join(cells)} |", flush=True)
