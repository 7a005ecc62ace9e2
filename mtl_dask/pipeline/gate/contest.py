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
from mtl_dask.pipeline.gate.comparison import Check, Pairs, Status, compare, compare_tasks
from mtl_dask.pipeline.gate.reference import Evidence, Reference, positions
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.gate.surprise import Surprises, has_swollen_day, surprise
from mtl_dask.selection.folds import row_fraction

SERVING, TRIAL, TASKS = "serving model", "trial", "each task"
EARLIER, NEW_ROWS = "earlier champions", "new rows"
#: How many earlier champions are remembered.
GENERATIONS = 14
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
    ) -> None:
        ours, theirs = model.schema, champion.model.schema
        if (ours.task, ours.target) != (theirs.task, theirs.target):
            raise DataError("their task or target columns differ")
        if (model.classes is None) != (champion.model.classes is None):
            raise DataError("one is a classifier and the other a regressor")
        self._gate, self._model, self._trial = gate, model, trial
        self._champion, self._evidence = champion, evidence
        self._rival = champion.trial or champion.model
        self._balanced = model.parameters.get("class_weight") == "balanced"
        shared = shared_losses(model, self._rival)
        if not shared:
            raise DataError("they have no loss in common")
        self.loss = "error" if self._balanced else shared[0]
        #: The champion's losses on its reference rows.
        self.baseline = self._losses(evidence.kept, self._rival)
        tonight = surprise(self._losses(evidence.new, self._rival), self.baseline, gate.min_rows)
        if champion.reference and has_swollen_day(rows_by_day, champion.reference.rows_by_day):
            tonight = np.inf
        earlier = champion.reference.surprises if champion.reference else ()
        self._surprises = Surprises(tonight, np.array(earlier, float))

    def on_reference(self, rows: int, same_settings: bool) -> list[Check]:
        """`rows` is how many the challenger was fitted on."""
        gate, served = self._gate, self._known(self._model)
        trusted, tolerance = self._trusted(served), self._tolerance()
        tried = self._known(self._trial or self._model)
        fitted = replace(served, champion=self._in_sample(rows)) if same_settings else served
        trial = compare(TRIAL, tried.take(trusted), gate, tolerance)
        return [
            compare(SERVING, fitted.take(trusted), gate, tolerance),
            compare_tasks(TASKS, served.take(trusted), gate),
            trial if self._trial else Check(TRIAL, Status.NOT_CHECKED, "it has no trial", "known"),
            self._against_earlier(tried),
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
        return [served, compare_tasks(TASKS, pairs, gate), *unmade]

    def on_new_rows(self) -> Check:
        if self._trial is None:
            return Check(NEW_ROWS, Status.NOT_CHECKED, "it has no trial", "new")
        new = self._evidence.new
        # Rows beyond the champion's share may be old ones that it was fitted on.
        new = new.take(row_fraction(new.rows) < (self._champion.lineage["holdout"] or 1))
        gate = self._gate
        return compare(NEW_ROWS, self._new(self._trial, new), gate, gate.tolerance)

    def handed_on(self, reference: Reference) -> Reference:
        """The challenger's reference, with what is known of this champion and those before it."""
        losses = np.column_stack([self.baseline.mean(axis=1), self._earlier()])[:, :GENERATIONS]
        losses[~self._evidence.unchanged] = np.nan
        found = positions(reference.sample, self._evidence.kept)
        history = np.where(found[:, None] >= 0, losses[found], np.nan).astype(np.float32)
        surprises = self._surprises.handed_on()
        return replace(reference, history=history, loss=self.loss, surprises=surprises)

    def _tolerance(self) -> float:
        """Days differ, so the more of the rows are new, the further a sound model moves."""
        new, known = len(self._evidence.new), len(self._evidence.kept)
        widening = min(1, 3 * new / max(new + known, 1)) if self._model.classes is None else 0
        return self._gate.tolerance * self._surprises.strictness() * (1 + widening)

    def _in_sample(self, rows: int) -> np.ndarray:
        """What a model as good as the champion loses on rows that it was fitted on.

        With many small tasks that is far less than a trial loses, and the gap would hide harm.
        The gap shrinks in proportion as rows are added.
        """
        gap = self.baseline - self._losses(self._evidence.kept, self._champion.model)
        share = GAP_EXPECTED * min(1, self._champion.lineage["rows"] / rows)
        return self.baseline - share * gap * self._evidence.unchanged[:, None]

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

    def _against_earlier(self, tried: Pairs) -> Check:
        """Harm that comes a little each night passes against each night's champion."""
        gate, checks = self._gate, []
        means = tried.challenger.mean(axis=1, keepdims=True)
        for nights, losses in enumerate(self._earlier().T, 1):
            if (rows := ~np.isnan(losses)).sum() < max(gate.min_rows, len(tried) / 4):
                continue
            pairs = replace(tried, challenger=means, champion=losses[:, None]).take(rows)
            if self._unchanged_decide(pairs, unchanged := self._evidence.unchanged[rows]):
                pairs = pairs.take(unchanged)
            tolerance = gate.tolerance * self._surprises.leeway(nights, 1 - rows.mean())
            checks.append(
                compare(EARLIER, pairs, gate, tolerance, "an earlier champion", wild=False)
            )
        none = Check(EARLIER, Status.NOT_CHECKED, "too few rows of any are left", "known")
        failed = (check for check in checks if check.status == Status.FAILED)
        return next(failed, checks[-1] if checks else none)

    def _earlier(self) -> np.ndarray:
        reference = self._champion.reference
        # A row's mean over several targets cannot be weighed by its classes.
        unweighable = self._balanced and self._model.columns_are_tasks
        if reference is None or reference.loss != self.loss or unweighable:
            return np.empty((len(self.baseline), 0))
        return reference.history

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
