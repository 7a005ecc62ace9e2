"""Checks, and the one that matters most: is a loss clearly higher, row by row?"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mtl_dask.pipeline.config.spec import Gate
from mtl_dask.pipeline.gate.sample import Sample

#: The chance of taking a challenger that is at the edge of the tolerance for one beyond it.
FALSE_ALARM = 0.025
#: The most harm, as a share of the loss, that the noise of a large sample can excuse.
MOST_EXCUSED = 0.1
_LISTED_TASKS, _WILD_ROWS = 20, 5


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Check:
    check: str
    status: Status
    #: What was found, or why nothing could be.
    detail: str
    #: For a comparison: its rows, "known" to the champion or "new", and the two mean losses.
    rows: str = ""
    count: int = 0
    loss: str = ""
    champion: float | None = None
    challenger: float | None = None
    standard_error: float | None = None
    worst_tasks: list[Any] = field(default_factory=list)


def status_of(failed: Any) -> Status:
    return Status.FAILED if failed else Status.PASSED


@dataclass(frozen=True, eq=False)
class Pairs:
    """Two models' losses on the same rows, with a column for each target."""

    rows: str
    loss: str
    sample: Sample
    challenger: np.ndarray
    champion: np.ndarray
    #: Whether all classes weigh the same.
    balanced: bool

    def __len__(self) -> int:
        return len(self.sample)

    def take(self, rows: np.ndarray) -> "Pairs":
        losses = {"challenger": self.challenger[rows], "champion": self.champion[rows]}
        return replace(self, sample=self.sample.take(rows), **losses)

    def weights(self) -> np.ndarray:
        """They add up to one."""
        weights = np.tile(self.sample.rows.weights[:, None], self.champion.shape[1])
        if self.balanced:
            for target, column in zip(self.sample.schema.target, weights.T, strict=True):
                codes = pd.factorize(self.sample.column(target))[0]
                column /= np.bincount(codes, column)[codes]
        return weights / weights.sum()

    def without_wild_rows(self) -> "Pairs":
        """A row that costs both models more than all the others do would hide any harm to those."""
        least = np.minimum(self.challenger, self.champion).sum(axis=1)
        others = np.sort(least)[:-_WILD_ROWS].sum()
        return self.take(least <= others) if others else self

    def difference(self) -> tuple[float, float, float]:
        """The champion's mean loss, what the challenger adds to it, and the standard error."""
        weights, gaps = self.weights(), self.challenger - self.champion
        mean = float((weights * gaps).sum())
        error = np.linalg.norm((weights * (gaps - mean)).sum(axis=1))
        return float((weights * self.champion).sum()), mean, float(error)

    def is_clearly_better(self) -> bool:
        _, mean, error = self.difference()
        return bool(mean < ndtri(FALSE_ALARM) * error)


def compare(
    name: str,
    pairs: Pairs,
    gate: Gate,
    tolerance: float,
    rival: str = "the champion",
    *,
    wild: bool = True,
    suspect: bool = False,
) -> Check:
    """With `wild`, it has to catch a challenger that makes a few huge errors.

    For a `suspect` one, not even a small sample excuses more than a large one does.
    """
    count = len(pairs)
    if count < gate.min_rows:
        return too_few(name, pairs.rows, count, gate)
    base, mean, error = pairs.without_wild_rows().difference()
    allowed = tolerance * base - ndtri(FALSE_ALARM) * error
    if (wild or suspect) and pairs.loss != "error":
        # A few huge errors make their own standard error huge as well, so it excuses only so much.
        few = 0 if suspect else 5 / np.sqrt(count)
        allowed = min(allowed, base * max(tolerance, MOST_EXCUSED, few))
    failed = not mean <= max(allowed, _rounding(pairs))
    detail = (
        f"its {pairs.loss.replace('_', ' ')} on {count:,} held-out {pairs.rows} rows is "
        f"{base + mean:.4g} against {rival}'s {base:.4g}"
    )
    found = pairs.rows, count, pairs.loss, base, base + mean, error
    return Check(name, status_of(failed), detail, *found)


def compare_tasks(name: str, pairs: Pairs, gate: Gate) -> Check:
    """Harm to a few tasks, which the total can hide."""
    if len(pairs) < gate.min_rows:
        return too_few(name, pairs.rows, len(pairs), gate)
    sample, weights = pairs.sample, pairs.weights().ravel()
    if sample.schema.task is None:
        codes, labels = pd.factorize(np.tile(sample.schema.target, len(pairs)))
    else:
        codes, labels = pd.factorize(sample.rows.task)
    compared = np.bincount(codes) >= gate.min_rows
    if not compared.any():
        detail = f"no task has {gate.min_rows} held-out {pairs.rows} rows"
        return Check(name, Status.NOT_CHECKED, detail, pairs.rows)
    weights /= np.bincount(codes, weights)[codes]
    gaps = (pairs.challenger - pairs.champion).ravel()
    means = np.bincount(codes, weights * gaps)
    errors = np.sqrt(np.bincount(codes, (weights * (gaps - means[codes])) ** 2))
    # A task that the champion gets nearly all right is not lost by a single mistake.
    base = np.maximum(np.bincount(codes, weights * pairs.champion.ravel()), pairs.difference()[0])
    noise = np.maximum(-ndtri(FALSE_ALARM / compared.sum()) * errors, _rounding(pairs))
    worse = pd.Series(means, labels)[
        compared & (means > np.maximum(gate.task_tolerance * base, noise))
    ]
    worst = worse.nlargest(_LISTED_TASKS).index.tolist()
    detail = f"it is clearly worse for {len(worse):,} of {compared.sum():,} tasks"
    detail += f", such as {worst[0]}" if worst else ""
    failed = len(worse) > gate.max_worse_tasks * compared.sum()
    return Check(name, status_of(failed), detail, pairs.rows, len(pairs), worst_tasks=worst)


def too_few(name: str, rows: str, count: int, gate: Gate) -> Check:
    detail = (
        f"{count} held-out {rows} rows are too few to judge by: gate.min_rows is {gate.min_rows}"
    )
    return Check(name, Status.NOT_CHECKED, detail, rows, count)


def _rounding(pairs: Pairs) -> float:
    """Exact fits have losses that differ only by rounding, and those are equal."""
    return 1e-9 * float(np.var(pairs.sample.rows.y)) if pairs.loss == "squared_error" else 0.0
