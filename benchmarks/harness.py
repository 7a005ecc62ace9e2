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
        if self.within is not None:
            ratio = self.ours / self.theirs
            shown, target, met = (
                f"{ratio:.2f}× as much",
                f"≤ {self.within:g}×",
                ratio <= self.within,
            )
        else:
            ratio = self.theirs / self.ours
            shown = f"{ratio:,.{1 if ratio < 100 else 0}f}× faster"
            target, met = f"≥ {self.faster or 0:g}×", ratio >= (self.faster or 0)
        verdict = f"{target}: {'met' if met else 'MISSED'}" if self.within or self.faster else ""
        figures = [f"{value:.3g} {self.unit}" for value in (self.ours, self.theirs)]
        return f"| {' | '.join([self.work, self.against, *figures, shown, verdict, self.note])} |"


HEADER = "| Work | Against | Ours | Theirs | Ratio | Target | Note |\n" + "|---" * 7 + "|"


def case(function: Callable[[Settings], Iterator[Comparison]] | None = None, *, slow=False):
    """Register a case under its function's name. A slow one runs only when it is named."""

    def register(function):
        CASES[function.__name__] = (function, slow)
        return function

    return register(function) if function else register
