"""Time us beside a peer in one run, and report the ratio against its target."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CASES = {}


@dataclass(frozen=True)
class Settings:
    #: A folder for generated data, which later runs reuse.
    data: Path
    #: Where the public data sets are; cases that need them are skipped without it.
    public: Path
    repeats: int = 5
    #: Generated workloads have this share of their stated rows.
    scale: float = 1.0

    def rows(self, stated):
        return int(stated * self.scale)

    def time(self, work: Callable, repeats=None, warm_up=True):
        """The median time and the last result, after one run that pays for imports and JIT."""
        if warm_up:
            work()
        times = []
        for _ in range(repeats or self.repeats):
            start = time.perf_counter()
            result = work()
            times.append(time.perf_counter() - start)
        return statistics.median(times), result

    def time_slow(self, work: Callable):
        """For a peer that takes so long that warming up makes no difference."""
        return self.time(work, min(self.repeats, 3), warm_up=False)


@dataclass(frozen=True)
class Comparison:
    """Our figure and another. Give the target as `faster` or as `within`, or leave it out."""

    work: str
    against: str
    ours: float
    theirs: float
    faster: float | None = None
    within: float | None = None
    unit: str = "s"
    note: str = ""

    def row(self):
        ratio, verdict = self.ours / self.theirs, ""
        shown = f"{ratio:.2f}× as much"
        if self.faster or (ratio < 1 and not self.within and self.unit == "s"):
            shown = f"{1 / ratio:,.{1 if ratio > 0.01 else 0}f}× faster"
        if self.faster:
            verdict = f"≥ {self.faster:g}×: {'met' if ratio * self.faster <= 1 else 'MISSED'}"
        if self.within:
            verdict = f"≤ {self.within:g}×: {'met' if ratio <= self.within else 'MISSED'}"
        figures = [f"{float(f'{value:.3g}'):g} {self.unit}" for value in (self.ours, self.theirs)]
        return f"| {' | '.join([self.work, self.against, *figures, shown, verdict, self.note])} |"


HEADER = "| Work | Against | Ours | Theirs | Ratio | Target | Note |\n" + "|---" * 7 + "|"


def case(function: Callable[[Settings], Iterator[Comparison]] | None = None, *, slow=False):
    """Register a case under its function's name. A slow one runs only when it is named."""

    def register(function):
        CASES[function.__name__] = (function, slow)
        return function

    return register(function) if function else register
