"""The challenger against the champion.

A challenger has learned from tonight's rows, so it wins on them even if they are wrong. Wrong rows
show in the harm that they do on the champion's reference rows. The champion is represented by its
trial, which never saw those, so having been fitted on them is no advantage to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.errors import DataError
from mtl_dask.metrics.tally import shared_losses
from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Gate
from mtl_dask.pipeline.gate.comparison import Check, Pairs, Status, compare, compare_tasks, too_few
from mtl_dask.pipeline.gate.forecast import allowance, latest_rows, moved_ahead
from mtl_dask.pipeline.gate.reference import Evidence, Reference, positions
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.gate.surprise import Expectation
from mtl_dask.selection.folds import row_fraction

SERVING, TRIAL, TASKS = "serving model", "trial", "each task"
EARLIER, NEW_ROWS, FORECAST = "earlier champions", "new rows", "forecast"
#: The shares of the tolerance that hold for a surprising night, and for all such nights together.
ONE_SURPRISE, ALL_SURPRISES = 0.2, 0.5
#: How much of the champion's gain from seeing a row is asked of a challenger that has seen it.
GAP_EXPECTED = 0.8


@dataclass(frozen=True)
class Champion:
    model: Model
    #: None if it had too few rows to hold any out.
    trial: Model | None
    lineage: dict[str, Any]
    #: None if it kept none, as in a work directory of format 1.
    reference: Reference | None


class Contest:
    def __init__(
        self,
        gate: Gate,
        model: Model,
        trial: Model | None,
        champion: Champion,
        evidence: Evidence,
        rows_by_day: Mapping[int, int],
        time: str | None,
    ) -> None:
        ours, theirs = model.schema, champion.model.schema
        if (ours.task, ours.target) != (theirs.task, theirs.target):
            raise DataError("their task or target columns differ")
        if (model.classes is None) != (champion.model.classes is None):
            raise DataError("one is a classifier and the other a regressor")
        self._gate, self._model, self._trial = gate, model, trial
        self._champion, self._rows_by_day, self._time = champion, rows_by_day, time
        self._rival = champion.trial or champion.model
        self._balanced = model.parameters.get("class_weight") == "balanced"
        shared = shared_losses(model, self._rival)
        if not shared:
            raise DataError("they have no loss in common")
        self.loss = "error" if self._balanced else shared[0]
        self._expected = expected = Expectation(
            self._rival, self.loss, champion.reference, rows_by_day, gate.min_rows
        )
        self._evidence = evidence = expected.caught_up(evidence)
        #: The champion's losses on its reference rows.
        self.baseline = self._losses(evidence.kept, self._rival)
        self._surprise = expected.surprise(evidence)
        self._is_surprised = abs(self._surprise) > expected.limit or expected.has_odd_day(evidence)

    def on_reference(self, same_settings: bool) -> list[Check]:
        gate, served = self._gate, self._known(self._model)
        trusted, tolerance = self._trusted(served), self._tolerance()
        tried = self._known(self._trial or self._model).take(trusted)
        fitted = self._in_sample(served) if same_settings else served
        # The serving model shows any huge errors, and a trial's noise is no cause to reject it.
        trial = compare(TRIAL, tried, gate, tolerance, wild=self._is_surprised)
        tasks, *forecast = self._as_forecast(served, trusted, same_settings)
        return [
            compare(SERVING, fitted.take(trusted), gate, tolerance),
            tasks,
            trial if self._trial else Check(TRIAL, Status.NOT_CHECKED, "it has no trial", "known"),
            self._against_earlier(tried, self._unharmed()[trusted]),
            *forecast,
        ]

    def on_borrowed_rows(self) -> list[Check]:
        """The champion's trial has seen most of these, so only the serving model is a match."""
        gate, evidence, theirs = self._gate, self._evidence, self._champion.model.schema
        unmade = [
            Check(name, Status.NOT_CHECKED, "the champion kept too few rows", "known")
            for name in (EARLIER, TRIAL)
        ]
        pairs = self._known(self._model)
        if len(pairs) < gate.min_rows and self._look_familiar(evidence.new):
            pairs = self._new(self._model, evidence.new)
        if lacking := [name for name in theirs.features if name not in pairs.sample.schema.columns]:
            detail = f"the champion kept too few rows, and tonight's lack its {lacking[0]!r}"
            if theirs.tabular:
                return [Check(SERVING, Status.NOT_CHECKED, detail, "known"), *unmade]
        served = compare(SERVING, pairs, gate, self._tolerance())
        if pairs.rows == "new":
            return [served, compare_tasks(TASKS, pairs, gate), *unmade]
        tasks, *forecast = self._as_forecast(pairs, np.ones(len(pairs), bool), False)
        return [served, tasks, *unmade, *forecast]

    def on_new_rows(self) -> Check:
        if self._trial is None:
            return Check(NEW_ROWS, Status.NOT_CHECKED, "it has no trial", "new")
        new = self._evidence.new
        # Rows beyond the champion's share may be old ones that it was fitted on.
        new = new.take(row_fraction(new.rows) < (self._champion.lineage["holdout"] or 1))
        gate = self._gate
        return compare(NEW_ROWS, self._new(self._trial, new), gate, gate.tolerance)

    def handed_on(self, reference: Reference) -> Reference:
        """The challenger's reference, with the harm that surprising nights have done so far."""
        same = self._evidence.unchanged
        found = positions(reference.sample, self._evidence.kept.take(same))
        # Position -1, of a row that is new, finds the value that is appended.
        if self._is_surprised:
            unharmed = np.append(self._unharmed()[same], np.nan)[found]
        else:
            harm = np.append((self.baseline.mean(axis=1) - self._unharmed())[same], 0)[found]
            losses = self._losses(reference.sample, self._trial or self._model)
            unharmed = losses.mean(axis=1) - harm
        history, surprises = unharmed[:, None], self._expected.handed_on(self._surprise)
        return replace(
            reference, history=history.astype(np.float32), loss=self.loss, surprises=surprises
        )

    def _tolerance(self) -> float:
        """Days differ, so the more of the rows are new, the further a sound model moves."""
        new, known = len(self._evidence.new), len(self._evidence.kept)
        widening = min(1, 3 * new / max(new + known, 1)) if self._model.classes is None else 0
        return self._gate.tolerance * (ONE_SURPRISE if self._is_surprised else 1) * (1 + widening)

    def _in_sample(self, pairs: Pairs) -> Pairs:
        """With what a model as good as the champion loses on rows that it was fitted on.

        With many small tasks that is far less than a trial loses, and the gap would hide harm.
        The gap shrinks in proportion as rows are added.
        """
        gap = pairs.champion - self._losses(pairs.sample, self._champion.model)
        rows = self._champion.lineage["rows"] / sum(self._rows_by_day.values())
        gain = GAP_EXPECTED * min(1, rows) * gap * self._evidence.unchanged[:, None]
        return replace(pairs, champion=pairs.champion - gain)

    def _as_forecast(self, served: Pairs, rows: np.ndarray, same_settings: bool) -> list[Check]:
        """The check of each task and, if time matters to either model, that of the forecast."""
        gate, time, ahead = self._gate, self._time, served
        if time and (moved := moved_ahead(self._evidence, time, self._rows_by_day)):
            ours = self._losses(moved.current, self._model)
            theirs = self._losses(moved.kept, self._rival)
            ahead = replace(served, sample=moved.kept, challenger=ours, champion=theirs)
        sides = (ahead.challenger, served.challenger), (ahead.champion, served.champion)
        if not time or all(np.array_equal(*side) for side in sides):
            return [compare_tasks(TASKS, served.take(rows), gate)]
        rows = self._expected.ordinary(rows)
        swings = ahead.champion - served.champion
        # The challenger may be the first to have learned how the known days differ.
        tried = self._known(self._trial or self._rival).challenger
        learned = (self._unharmed() - tried.mean(axis=1))[:, None]
        swings += learned if learned[rows].mean() > 0 else 0
        swings[~rows] = swings[rows].mean(axis=0)
        each = replace(ahead, champion=ahead.champion + allowance(swings, ahead.sample.rows.task))
        fitted, tolerance = self._in_sample(ahead) if same_settings else ahead, self._tolerance()
        if not np.isinf(self._surprise):
            tolerance += allowance(swings).mean() / max(fitted.champion.mean(), 1e-300)
        if not self._is_surprised:
            # A level that has caught up with a trend is further from the early rows, and rightly.
            latest = rows & latest_rows(served.sample, time)
            if latest.sum() >= gate.min_rows and ahead.take(latest).is_clearly_better():
                rows = latest
        forecast = compare(FORECAST, fitted.take(rows), gate, tolerance)
        forecast = replace(forecast, detail=f"as a forecast, {forecast.detail}")
        # A level makes up for a wrong feature, and may land where known days have been.
        may_make_up = same_settings and self._model.drifts
        if may_make_up and (problem := self._expected.unfamiliar_feature(self._evidence)):
            detail = f"its latest level cannot be trusted: {problem}"
            forecast = Check(FORECAST, Status.FAILED, detail, "new")
        return [compare_tasks(TASKS, each.take(rows), gate), forecast]

    def _trusted(self, served: Pairs) -> np.ndarray:
        """The reference rows to judge on."""
        evidence = self._evidence
        unchanged, tasks = evidence.unchanged, evidence.kept.rows.task
        if not self._unchanged_decide(served, unchanged):
            return np.ones(len(unchanged), bool)
        if tasks is None:
            return unchanged
        # Where whole tasks were restated or lost, their old rows are all the evidence there is.
        changed, codes = ~unchanged & ~evidence.expired, pd.factorize(tasks)[0]
        orphans = changed & ~np.isin(codes, codes[unchanged])
        return unchanged | orphans if 2 * orphans.sum() > changed.sum() else unchanged

    def _unchanged_decide(self, pairs: Pairs, unchanged: np.ndarray) -> bool:
        """Rows that have changed or left may be the wrong ones, so those that have not decide.

        Where they are few, they can only clear a challenger, by showing it to be the better model.
        """
        if unchanged.sum() < self._gate.min_rows:
            return False
        return bool(unchanged.mean() >= 0.5) or pairs.take(unchanged).is_clearly_better()

    def _against_earlier(self, tried: Pairs, unharmed: np.ndarray) -> Check:
        """Harm that comes a little each night passes against each night's champion.

        That of surprising nights adds up. That of the others is drift, and is not held against it.
        """
        if not self._is_surprised:
            if np.isnan(self._surprise):
                return too_few(EARLIER, "new", len(self._evidence.new), self._gate)
            return Check(EARLIER, Status.PASSED, "the new rows are no surprise", "new")
        # A row's mean over several targets cannot be weighed by its classes.
        if self._balanced and self._model.columns_are_tasks:
            return Check(EARLIER, Status.NOT_CHECKED, "it balances several targets", "known")
        means = tried.challenger.mean(axis=1, keepdims=True)
        pairs = replace(tried, challenger=means, champion=unharmed[:, None])
        gate, pairs = self._gate, pairs.take(~np.isnan(unharmed))
        tolerance, rival = ALL_SURPRISES * gate.tolerance, "an earlier champion"
        again = self._expected.was_surprised
        return compare(EARLIER, pairs, gate, tolerance, rival, wild=False, suspect=again)

    def _unharmed(self) -> np.ndarray:
        """The champion's losses but for surprising nights. NaN for a row that came on one."""
        reference, losses = self._champion.reference, self.baseline.mean(axis=1)
        if reference and reference.loss == self.loss and reference.history.size:
            losses[: len(reference.history)] = reference.history[:, 0]
        return losses

    def _look_familiar(self, rows: Sample) -> bool:
        """Whether the champion predicts them about as well as it once did its own."""
        scores = self._champion.lineage["scores"].get("multi-task", {})
        squares = scores.get("rmse") and scores["rmse"] ** 2
        recorded = squares if self.loss == "squared_error" else scores.get(self.loss)
        return not (recorded and len(rows)) or self._losses(rows, self._rival).mean() < 3 * recorded

    def _known(self, model: Model) -> Pairs:
        ours, kept = self._losses(self._evidence.current, model), self._evidence.kept
        return Pairs("known", self.loss, kept, ours, self.baseline, self._balanced)

    def _new(self, model: Model, rows: Sample) -> Pairs:
        losses = self._losses(rows, model), self._losses(rows, self._rival)
        return Pairs("new", self.loss, rows, *losses, self._balanced)

    def _losses(self, rows: Sample, model: Model) -> np.ndarray:
        return rows.losses(model, self.loss) if len(rows) else np.empty((0, 1))
