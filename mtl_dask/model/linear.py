"""A fitted model: a linear function for each task, any further effects, and a link."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, log_expit, softmax

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import select_columns
from mtl_dask.core.schema import Schema
from mtl_dask.errors import DataError, MissingValueError
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.periods import TIME
from mtl_dask.formula.links import NO_EXPOSURE
from mtl_dask.model.deferred import Deferred, resolved
from mtl_dask.model.details import Details
from mtl_dask.model.drift import Drift
from mtl_dask.model.effects import Effects, with_parents
from mtl_dask.model.families import Family
from mtl_dask.model.products import Coefficients, row_scores
from mtl_dask.model.terms import FittedTerm, Noise
from mtl_dask.model.uncertainty import Uncertainty


class Scores(NamedTuple):
    values: np.ndarray
    #: Which rows have a new task, and which were held at a bound.
    new_task: np.ndarray
    far_out: np.ndarray


class Prediction(NamedTuple):
    """For raw rows: the linear predictor, its typical posterior variance, and their codes."""

    eta: np.ndarray
    variance: np.ndarray
    codes: dict[str, np.ndarray]
    #: Which rows were held at their level's bounds, and the log of each one's chance of being open.
    far_out: np.ndarray
    closure: np.ndarray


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
    #: What turns scores into log-odds: (outputs, 2), each one's slope and intercept, or
    #: (outputs, outputs + 1), a matrix and the intercepts.
    calibration: np.ndarray | Deferred[np.ndarray] | None = None
    details: Details = field(default_factory=Details)
    #: (tasks + 1, outputs): what each task's own class frequencies add to the log-odds, where
    #: balancing took them out of the scores.
    task_odds: np.ndarray | None = None
    uncertainty: Uncertainty | Deferred[Uncertainty] | None = None
    #: Curves and surfaces, whose columns follow the encoded features.
    basis: Basis | None = None
    #: What is added to the tasks' linear functions: shared curves, the tasks' own, and groups.
    effects: tuple[Effects, ...] = ()
    #: How levels have moved. The intercepts are the latest levels, which forecasts start from.
    drifts: tuple[Drift, ...] = ()
    #: Where tasks had long runs of zeros: the log of their chance of being open, over time.
    closures: Drift | None = None
    #: Where variances were learned: the terms, the features' training means, and the noise.
    terms: tuple[FittedTerm, ...] = ()
    centre: np.ndarray | None = None
    noise: Noise | None = None
    #: None where scores are the predictions, or are calibrated.
    family: Family | None = None
    #: Whether the inverse link is averaged over the effects' posterior.
    averaged: bool = False
    #: The most of that variance that counts, in a model of format 2.
    most_variance: float | None = None
    #: Under a log link: the range within which a score is held, before any offset.
    bounds: Sequence[float] | None = None
    #: Whether the predicted class is the likeliest one, where that is not the best-scoring one.
    decides_by_odds: bool = False

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def columns_are_tasks(self) -> bool:
        """Whether it was fitted on a 2-D y, so that every row is scored for every task."""
        return len(self.schema.target) > 1

    @property
    def task_group(self) -> str:
        """The tasks' name among the groupings."""
        return self.schema.task or "task"

    @property
    def is_averaged(self) -> bool:
        return self.averaged and self.family is not None and self.family.link != "identity"

    @cached_property
    def tables(self) -> dict[str, Effects]:
        """Each grouping's deviations from those above it, and under "" the shared coefficients."""
        tables = {effects.group: effects for effects in self.effects}
        shared = self.coefficients.of_tasks(slice(-1, None))
        own = Coefficients(*(a - b for a, b in zip(self.coefficients, shared, strict=True)))
        for name, (slopes, intercepts) in (("", shared), (self.task_group, own)):
            linear, labels = np.arange(slopes.shape[2]), self.tasks[: len(slopes) - 1]
            none = Coefficients(slopes[..., :0], intercepts)
            further = tables.get(name) or Effects(name, labels, linear[:0], none, 0 * intercepts)
            joined = Coefficients(np.dstack([slopes, further.coefficients.slopes]), intercepts)
            tables[name] = replace(
                further, columns=np.r_[linear, further.columns], coefficients=joined
            )
        return tables

    @cached_property
    def task_totals(self) -> Coefficients:
        """The tasks' linear functions, with those of the groups that hold them."""
        if not self.effects:
            return self.coefficients
        tables = {effects.group: effects for effects in self.effects}
        return with_parents(self.coefficients, tables, self.task_group)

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
        return self.scored(block)[:2]

    def scored(self, block: Block) -> Scores:
        if not self.effects:
            return Scores(*self._linear_score(block), np.zeros(len(block), bool))
        eta, variance, levels, far_out, closure = self.predictor(block)
        if self.most_variance:
            variance = np.minimum(variance, self.most_variance)
        scores = self.family.averaged(eta, variance) if self.family and self.averaged else eta
        if self.bounds:
            held = self.held(scores, block)
            far_out |= (held != scores)[:, 0]
            scores = held + closure
        return Scores(scores, levels[self.task_group] < 0, far_out)

    def held(self, scores: np.ndarray, block: Block) -> np.ndarray:
        """Within any bounds."""
        if not self.bounds:
            return scores
        given = self._offset(block)
        offset = 0.0 if given is None else given.astype(np.float64)[:, None]
        return np.clip(scores, self.bounds[0] + offset, self.bounds[1] + offset)

    def _offset(self, block: Block) -> np.ndarray | None:
        """Under a log link, that of no exposure is finite."""
        if block.offset is None or self.family is None or self.family.link != "log":
            return block.offset
        return np.maximum(block.offset, NO_EXPOSURE)

    def expanded(self, block: Block) -> Iterator[tuple[Block, dict[str, np.ndarray]]]:
        """Raw rows in pieces, encoded and expanded, and each row's code in each grouping."""
        block = replace(block, offset=self._offset(block))
        block = self.encoder.with_group_labels(block, training=False)
        for encoded in self.encoder.encode(block):
            for piece in self.basis.expand(encoded) if self.basis else [encoded]:
                known = {"": np.zeros(len(piece), np.intp), self.task_group: self.task_codes(piece)}
                others = (each for each in self.effects if each.group not in known)
                yield (
                    piece,
                    known | {e.group: e.codes(piece.columns[e.group], piece) for e in others},
                )

    def predictor(self, block: Block) -> Prediction:
        etas, levels, excesses, closures = [], [], [], []
        linear = slice(len(self.encoder.names))
        for piece, codes in self.expanded(block):
            X = select_columns(piece.X, linear) if self.basis and self.basis.expansions else piece.X
            eta = self.score_encoded(replace(piece, X=X), codes[self.task_group])
            eta = sum((each.scores(piece.X, codes[each.group]) for each in self.effects), eta)
            moves = (each.scores(codes[each.group], piece.columns[TIME]) for each in self.drifts)
            excesses.append(self._excess(piece, codes))
            etas.append(sum(moves, eta) - excesses[-1])
            levels.append(codes)
            closures.append(self.closure(piece, codes))
        codes = {name: np.concatenate([each[name] for each in levels]) for name in levels[0]}
        eta = np.concatenate(etas)
        variance = sum(
            (e.variance.take(codes[e.group], axis=0) for e in self.effects if e.group), 0 * eta
        )
        far_out = np.concatenate(excesses)[:, 0] != 0
        return Prediction(eta, variance, codes, far_out, np.concatenate(closures))

    def closure(self, piece: Block, codes: Mapping[str, np.ndarray]) -> np.ndarray:
        if self.closures is None:
            return np.zeros((len(piece), 1))
        return self.closures.scores(codes[self.closures.group], piece.columns[TIME])

    def _excess(self, piece: Block, codes: Mapping[str, np.ndarray]) -> np.ndarray:
        """By how much the rows' levels add more than their bounds allow."""
        excess = np.zeros((len(piece), 1))
        for effects in self.effects:
            if effects.bounds is not None:
                own = codes[effects.group]
                added = self.tables[effects.group].scores(piece.X, own)
                excess += added - np.clip(added, effects.bounds[own, :1], effects.bounds[own, 1:])
        return excess

    def _linear_score(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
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
        if (offset := self._offset(block)) is not None:
            scores += offset[:, None]
        if not np.isfinite(scores.sum()):
            block.require_finite(block.X, self.encoder.names)
            block.require(np.isfinite(scores).all(axis=1), "the offset or score is not finite")
        return scores

    def decision(self, scores: np.ndarray) -> np.ndarray:
        """What classes are decided by, in scikit-learn's shape: a vector for one output."""
        scores = self.log_odds(scores) if self.decides_by_odds else scores
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def prediction(self, scores: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return self.decision(self.family.mean(scores) if self.family else scores)
        if len(self.classes) > 2:
            return self.classes[self.decision(scores).argmax(axis=1)]
        return self.classes[(self.decision(scores) > 0).astype(np.intp)]

    def log_odds(self, scores: np.ndarray) -> np.ndarray:
        calibration = resolved(self.calibration)
        assert calibration is not None
        if calibration.shape[1] == 2:
            return scores * calibration[:, 0] + calibration[:, 1]
        return scores @ calibration[:, :-1].T + calibration[:, -1]

    def probability(self, scores: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        """One column per class; with a 2-D y, the positive class's for each task.

        Without the rows' `task_codes`, classes are taken to be as frequent as over all tasks.
        """
        calibration = resolved(self.calibration)
        assert calibration is not None
        assert self.classes is not None
        odds = self.log_odds(scores)
        if self.task_odds is not None and self.columns_are_tasks:
            odds += self.task_odds[:-1, 0]
        elif self.task_odds is not None and codes is not None:
            odds += self.task_odds[codes]
        if self.columns_are_tasks:
            return expit(odds)
        if len(self.classes) == 2:
            return expit(np.hstack([-odds, odds]))
        against_rest = self.family is None and calibration.shape[1] == 2
        return softmax(log_expit(odds) if against_rest else odds, axis=1)
