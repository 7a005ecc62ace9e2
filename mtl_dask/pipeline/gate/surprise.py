"""Whether new rows carry on from the known ones, as under drift, or break with them.

Drift is to be followed. Where rows break with the past, a little harm to it gives them away.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

from mtl_dask.model import Model
from mtl_dask.pipeline.gate.reference import Evidence, Reference, days_of
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.gate.scoring_input import unfamiliar_column

#: A night surprises at so many times the median size of the last nights', or LEAST if more.
TIMES_USUAL, LEAST, NIGHTS = 5, np.log(1.15), 28
#: Until so many nights are known, it does so at AT_FIRST.
FEWEST_NIGHTS, AT_FIRST = 5, np.log(2)
#: A new day with so many times the usual rows surprises too: they may be duplicates.
TIMES_USUAL_ROWS = 3


class Expectation:
    """What a champion expects of new rows."""

    def __init__(
        self,
        model: Model,
        loss: str,
        old: Reference | None,
        rows_by_day: Mapping[int, int],
        min_rows: int,
    ) -> None:
        self._model, self._loss, self._min_rows = model, loss, min_rows
        self._earlier = list(old.surprises) if old else []
        history = old.history[:, :1] if old else np.empty((0, 1))
        #: The reference rows that came as a surprise.
        self._doubted = np.flatnonzero(np.isnan(history))
        self._swollen = _swollen_days(rows_by_day, old.rows_by_day) if old else set()
        last = max(old.rows_by_day if old else rows_by_day)
        self._missed_days = sorted(day for day in rows_by_day if last < day)[:-1]
        self.limit, self.was_surprised = _limit(self._earlier)

    def caught_up(self, evidence: Evidence) -> Evidence:
        """With the ordinary days between the champion's last and the latest among the known ones.

        Had their nights been promoted, they would be. So a rejection does not bring on the next.
        """
        days, known, ordinary = days_of(evidence.new), self._known(evidence), []
        # Among rows that are plainly wrong, a day may look ordinary by chance.
        if not (self._missed_days and len(known)) or np.isinf(self.surprise(evidence)):
            return evidence
        usual, last, odd = self._size(known), self._last_size(known), np.inf
        for day in sorted({*days.tolist()} & {*self._missed_days}):
            size = self._size(rows := evidence.new.take(days == day))
            # Drift goes on meanwhile, so a day need only be near the last ordinary one.
            distance = min(abs(size - usual), abs(size - last))
            is_near = distance <= min(self.limit, abs(size - odd))
            if is_near and not self._are_of_another_kind(rows, known):
                ordinary.append(day)
                last, odd = size, np.inf
            else:
                odd = size
        return evidence.with_known(np.isin(days, ordinary))

    def surprise(self, evidence: Evidence) -> float:
        """The log of the typical loss on new rows over that on known ones. NaN for too few.

        It is infinite for what no change of level explains.
        """
        new, known = evidence.new, self._known(evidence)
        if self._swollen or self._is_restated_for_the_worse(evidence):
            return np.inf
        if min(len(new), len(known)) < self._min_rows:
            return np.nan
        if self._are_of_another_kind(new, known):
            return np.inf
        size = self._size(new)
        if abs(surprise := size - self._size(known)) <= self.limit:
            return surprise
        # Under a trend new rows are far from most known ones, but not from the last.
        return min(surprise, size - self._last_size(known), key=abs)

    def unfamiliar_feature(self, evidence: Evidence) -> str:
        """What is wrong with a feature of the new rows, while they are the fewer."""
        new, known = evidence.new, evidence.kept
        is_judged = self._min_rows <= len(new) < evidence.unchanged.sum()
        return self._unfamiliar(new, known) if is_judged else ""

    def has_odd_day(self, evidence: Evidence) -> bool:
        """Whether, once caught up, the new rows still hold days from before the latest."""
        return bool(np.isin(days_of(evidence.new), self._missed_days).sum() >= self._min_rows)

    def handed_on(self, surprise: float) -> list[float]:
        return [surprise, *self._earlier][:NIGHTS]

    def ordinary(self, rows: np.ndarray) -> np.ndarray:
        """Those of some reference rows that came as no surprise, or all if they are too few."""
        ordinary = rows.copy()
        ordinary[self._doubted] = False
        return ordinary if ordinary.sum() >= self._min_rows else rows

    def _known(self, evidence: Evidence) -> Sample:
        return evidence.kept.take(self.ordinary(np.ones(len(evidence.kept), bool)))

    def _is_restated_for_the_worse(self, evidence: Evidence) -> bool:
        """They are of the same days as before, so the way in which days differ is no excuse."""
        before = evidence.kept.take(~evidence.unchanged & ~evidence.expired)
        after = evidence.new.take(np.isin(days_of(evidence.new), days_of(before)))
        if min(len(before), len(after)) < self._min_rows:
            return False
        return self._size(after) - self._size(before) > LEAST

    def _are_of_another_kind(self, rows: Sample, known: Sample) -> bool:
        """Whatever a day's level, its features are familiar and still tell high from low."""
        if min(len(rows), len(known)) < self._min_rows:
            return False
        model = self._model
        if _is_stuck(rows.rows.y, known.rows.y):
            return True
        now, before = (_rank_correlation(model, each) for each in (rows, known))
        if before > 0 and now + 2 / np.sqrt(len(rows)) < before / 4:
            return True
        return bool(self._unfamiliar(rows, known))

    def _unfamiliar(self, *samples: Sample) -> str:
        rows, known = (each.conformed(self._model.schema) for each in samples)
        # One that was constant, as a lag is at first, has no range to lie outside.
        for name in known.schema.numeric if known.schema.tabular else ():
            if len(values := np.unique(known.column(name))) == 1:
                rows = rows.with_column(name, values[0])
        return unfamiliar_column(self._model, rows, known, "the new rows")

    def _last_size(self, known: Sample) -> float:
        """Of as few last days as give enough rows."""
        days = days_of(known)
        return self._size(known.take(days >= np.sort(days)[-self._min_rows :][0]))

    def _size(self, rows: Sample) -> float:
        """The log of the typical loss. Roots keep a few large losses from deciding it."""
        roots = np.sqrt(rows.losses(self._model, self._loss))
        return 2 * float(np.log(roots.mean() + np.finfo(float).tiny))


def _limit(earlier: Sequence[float]) -> tuple[float, bool]:
    """And whether last night surprised, given those of the promoted nights, latest first.

    A champion that has learned from wrong rows is less surprised by more of them. So half the
    limit from before a surprise holds, for as long as the nights since have all been beyond that.
    """
    sizes = np.abs(earlier)[~np.isnan(earlier)]
    for night in reversed(range(min(len(sizes), NIGHTS // 2))):
        before = _usual_limit(sizes[night + 1 :])
        if sizes[night] > before and (sizes[:night] > before / 2).all():
            return before / 2, True
    return _usual_limit(sizes), False


def _usual_limit(sizes: np.ndarray) -> float:
    if len(finite := sizes[np.isfinite(sizes)]) < FEWEST_NIGHTS:
        return float(AT_FIRST)
    return float(max(TIMES_USUAL * np.median(finite), LEAST))


def _swollen_days(now: Mapping[int, int], before: Mapping[int, int]) -> set[int]:
    """Both give the rows of each day. Undated rows are all of day 0, which grows every night."""
    most = TIMES_USUAL_ROWS * np.median(list(before.values()))
    return {day for day, rows in now.items() if day and rows > max(most, before.get(day, 0))}


def _is_stuck(y: np.ndarray, known: np.ndarray) -> bool:
    """Whether all targets are the same, which the known ones make all but impossible."""
    y, known = np.asarray(y).ravel(), np.asarray(known).ravel()
    return bool((y == y[0]).all() and np.mean(known == y[0]) ** len(y) < 1e-6)


def _rank_correlation(model: Model, rows: Sample) -> float:
    """Of scores and targets, as the mean over outputs. It is 0 where either is constant."""
    scores, y = rows.scores(model), np.asarray(rows.rows.y).reshape(len(rows), -1)
    if model.classes is not None:
        y = y == (model.classes[1:] if len(model.classes) == 2 else model.classes)
    first, second = (rankdata(each, axis=0) - (len(rows) + 1) / 2 for each in (scores, y))
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return float(np.mean((first * second).sum(axis=0) / np.maximum(norms, 1e-9)))
