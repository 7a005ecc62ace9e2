"""One linear function per task, and a shared one for tasks that are new."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, softmax

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.schema import Schema
from mtl_dask.errors import DataError, MissingValueError
from mtl_dask.features import Encoder
from mtl_dask.model.deferred import Deferred, resolved
from mtl_dask.model.products import Coefficients, row_scores
from mtl_dask.model.uncertainty import Uncertainty


@dataclass(frozen=True, eq=False)
class Model:
    #: The public name of the estimator that fitted it, and that estimator's parameters.
    estimator: str
    parameters: Mapping[str, Any]
    encoder: Encoder
    tasks: np.ndarray
    coefficients: Coefficients
    #: None for a regression.
    classes: np.ndarray | None = None
    #: (outputs, 2): the slope and intercept that turn each score into log-odds.
    calibration: np.ndarray | Deferred[np.ndarray] | None = None
    #: What else the fit found, as JSON values and arrays.
    details: dict[str, Any] = field(default_factory=dict)
    #: (tasks + 1, outputs): what each task's own class frequencies add to the log-odds, where
    #: balancing took them out of the scores.
    task_odds: np.ndarray | None = None
    uncertainty: Uncertainty | Deferred[Uncertainty] | None = None

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def columns_are_tasks(self) -> bool:
        """Whether it was fitted on a 2-D y, so that every row is scored for every task."""
        return len(self.schema.target) > 1

    def for_workers(self) -> Self:
        """Only what scoring needs, so that little has to travel."""
        return replace(self, calibration=resolved(self.calibration), uncertainty=None, details={})

    @cached_property
    def _codes(self) -> LabelCodes:
        return LabelCodes("task", self.tasks, self.schema.exact_labels)

    def task_codes(self, block: Block) -> np.ndarray:
        """Each row's position in `tasks`, or -1 for a new task."""
        if self.schema.task is None:
            return np.zeros(len(block), np.intp)
        codes = self._codes.find(block.task, block)
        if self.parameters.get("unknown_task") == "error" and (codes < 0).any():
            row = int(codes.argmin())
            raise DataError(f"task {block.task[row]!s} in {block.place(row)} was not seen in fit")
        return codes

    def score(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The scores of raw rows, one column per output, and which rows have a new task."""
        codes, scores, start = self.task_codes(block), [], 0
        if not self.encoder.expands:
            # A gap shows in the scores, so there is no need to look for one first.
            with suppress(MissingValueError):
                return self.score_encoded(block, codes), codes < 0
        for piece in self.encoder.encode(block):
            scores.append(self.score_encoded(piece, codes[start : start + len(piece)]))
            start += len(piece)
        return scores[0] if len(scores) == 1 else np.concatenate(scores), codes < 0

    def score_encoded(self, block: Block, codes: np.ndarray) -> np.ndarray:
        slopes, intercepts = self.coefficients
        if self.columns_are_tasks:
            scores = block.X @ slopes[:-1, 0].T + intercepts[:-1, 0]
        else:
            scores = row_scores(block.X, codes, self.coefficients)
        if block.offset is not None:
            scores += block.offset[:, None]
        if not np.isfinite(scores.sum()):
            block.require_finite(block.X, self.encoder.names)
            block.require(np.isfinite(scores).all(axis=1), "the offset or score is not finite")
        return scores

    def predictive_deviation(self, block: Block) -> np.ndarray:
        """The standard deviation of each raw row's outcome about its prediction."""
        uncertainty = resolved(self.uncertainty)
        assert uncertainty is not None
        codes, pieces, start = self.task_codes(block), [], 0
        for piece in self.encoder.encode(block):
            tasks = [codes[start : start + len(piece)]]
            if self.columns_are_tasks:
                tasks = [np.full(len(piece), task) for task in range(len(self.tasks))]
            pieces.append(np.hstack([uncertainty.predictive_deviation(piece.X, t) for t in tasks]))
            start += len(piece)
        return self.decision(np.concatenate(pieces))

    def decision(self, scores: np.ndarray) -> np.ndarray:
        """Scores in scikit-learn's shape: a vector where there is one output."""
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def prediction(self, scores: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return self.decision(scores)
        if len(self.classes) > 2:
            return self.classes[scores.argmax(axis=1)]
        return self.classes[(self.decision(scores) > 0).astype(np.intp)]

    def probability(self, scores: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        """One column per class; with a 2-D y, the positive class's for each task.

        Without the rows' `task_codes`, classes are taken to be as frequent as over all tasks.
        """
        calibration = resolved(self.calibration)
        assert calibration is not None
        assert self.classes is not None
        odds = scores * calibration[:, 0] + calibration[:, 1]
        if self.task_odds is not None and self.columns_are_tasks:
            odds += self.task_odds[:-1, 0]
        elif self.task_odds is not None and codes is not None:
            odds += self.task_odds[codes]
        if self.columns_are_tasks:
            return expit(odds)
        if len(self.classes) == 2:
            return expit(np.hstack([-odds, odds]))
        return softmax(log_expit(odds), axis=1)
