"""What the estimators that Newton's method fits have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from mtl_dask.core.labels import positive_classes
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import Source
from mtl_dask.estimators.base import Classifier
from mtl_dask.estimators.convergence import ConvergingEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.model import Coefficients, Model
from mtl_dask.model.details import Details
from mtl_dask.selection.cross_validation import FOLDS
from mtl_dask.selection.path import Candidate, validate_paths
from mtl_dask.selection.training import Training
from mtl_dask.solvers.mixed.targets import ClassWeight
from mtl_dask.solvers.sparse.minimise import Newton, Penalty
from mtl_dask.solvers.sparse.questions import together


class IterativeEstimator(ConvergingEstimator):
    """A subclass gives a penalty with two sizes, the paths to search, and a place to start."""

    class_weight: ClassWeight = None
    standardize: bool
    warm_start: bool
    #: The parameters that hold the two sizes.
    _sizes: ClassVar[tuple[str, str]]

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Classifier._parameter_constraints,
        **ConvergingEstimator._parameter_constraints,
        "warm_start": ["boolean"],
    }

    @property
    def n_passes_(self) -> int:
        """How often the fit went through the rows, cross-validation included."""
        return int(self.model_.details["passes"])

    def _frame(self) -> dict[str, bool]:
        """Whether the solver's coordinates are centred, and whether they are scaled."""
        raise NotImplementedError

    def _start(self, training: Training, fold: int | None) -> Newton:
        raise NotImplementedError

    def _penalty(
        self, training: Training, encoder: Encoder, sizes: Candidate, fold: int | None
    ) -> Penalty:
        raise NotImplementedError

    def _paths(self, training: Training) -> Sequence[Sequence[Candidate]]:
        raise NotImplementedError

    def _adopt(self, solver: Newton, point: np.ndarray, encoder: Encoder) -> np.ndarray:
        """Another fit's point, made one that this fit may start from."""
        raise NotImplementedError

    def _finish(
        self, training: Training, solver: Newton, penalty: Any, sizes: Candidate
    ) -> tuple[Coefficients, np.ndarray | None, Details]:
        """The coefficients, the calibration, and the details that are the subclass's own."""
        raise NotImplementedError

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        given = [getattr(self, name) for name in self._sizes]
        training = Training(
            encoded(source, encoder),
            is_classifier(self),
            self.class_weight,
            FOLDS if "auto" in given else 1,
            **self._frame(),
        )
        with serial_blas():
            solver = self._start(training, None)
            details: Details = {}
            if "auto" not in given:
                sizes = float(given[0]), float(given[1])
                if self.warm_start and hasattr(self, "model_"):
                    point = _carried_over(self.model_, training, encoder, solver.point)
                    solver.point = self._adopt(solver, point, encoder)
            else:
                sizes, details = self._choose(training, encoder, solver)
            penalty = self._penalty(training, encoder, sizes, None)
            together(training.oracle, [solver.minimise(penalty, self._tol, self.max_iter)])
            coefficients, calibration, own = self._finish(training, solver, penalty, sizes)
        tasks, task_rows = training.tasks, training.task_rows
        if (columns := len(source.schema.target)) > 1:
            tasks, task_rows = np.arange(columns), task_rows.repeat(columns)
        details |= (
            self._convergence([solver])
            | own
            | cast(Details, dict(zip(self._sizes, sizes, strict=True)))
        )
        details |= {"passes": training.passes, "task_rows": task_rows}
        fields = {"classes": training.classes, "calibration": calibration, "details": details}
        return self._model(encoder, tasks, coefficients, training.centre, **fields)

    def _choose(
        self, training: Training, encoder: Encoder, solver: Newton
    ) -> tuple[Candidate, Details]:
        """The best sizes. The solver is moved to a fold's solution for them."""
        paths = self._paths(training)
        if not training.folds:
            return paths[len(paths) // 2][min(3, len(paths[0]) - 1)], {}
        found = validate_paths(
            training,
            paths,
            lambda fold: self._start(training, fold),
            lambda sizes, fold: self._penalty(training, encoder, sizes, fold),
        )
        solver.point = self._adopt(solver, found.point, encoder)
        return (float(found.best[0]), float(found.best[1])), {
            "validation": {"penalties": found.candidates, "loss": found.losses}
        }


def _carried_over(
    model: Model, training: Training, encoder: Encoder, cold: np.ndarray
) -> np.ndarray:
    """An earlier model as a point. Tasks, classes and features are matched by name."""
    slopes, intercepts = model.coefficients
    if model.columns_are_tasks:
        slopes, intercepts = (array[:-1, 0][None].repeat(2, 0) for array in (slopes, intercepts))
    known_tasks, known_outputs = _labels(model.encoder, model.tasks, model.classes)
    tasks, outputs = _labels(encoder, training.tasks, training.classes)
    task = np.append(_positions(known_tasks, tasks), -1)
    output = _positions(known_outputs, outputs)
    feature = _positions(model.encoder.names, encoder.names)
    slopes = np.where(feature >= 0, slopes[np.ix_(task, output, feature)], 0.0)
    point = training.frame.point(Coefficients(slopes, intercepts[np.ix_(task, output)]))
    return np.where(output[:, None] >= 0, point, cold)


def _labels(encoder: Encoder, tasks: np.ndarray, classes: np.ndarray | None) -> tuple[Any, Any]:
    """The names along a point's first two axes."""
    if len(encoder.schema.target) > 1:
        return [0], encoder.schema.target
    return tasks, [0] if classes is None else classes[positive_classes(classes)]


def _positions(known: Any, names: Any) -> np.ndarray:
    return pd.Index(known, dtype=object).get_indexer(pd.Index(names, dtype=object))
