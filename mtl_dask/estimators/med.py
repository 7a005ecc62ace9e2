"""MED: support vector machines that choose their features together."""

from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.preprocessing import StandardScaler
from sklearn.utils._param_validation import Interval

from mtl_dask.core import labels
from mtl_dask.core.block import Block
from mtl_dask.core.limits import require_memory
from mtl_dask.core.matrices import dense
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.estimators.base import Classifier, class_axis_first
from mtl_dask.estimators.convergence import ConvergingEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.model import Model
from mtl_dask.solvers.comparison.entropy import Task, select_features
from mtl_dask.solvers.comparison.trace_norm import with_mean_task


class MED(Classifier, ConvergingEstimator):
    """Multi-task maximum entropy discrimination (Jebara, 2011). It holds all rows in memory.

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    C : the weight of the hinge loss, as in an SVM.
    alpha : the prior odds against using a feature. Zero gives one SVM for each task.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    tol : stop once the objective is within this share of its minimum.
    max_iter : the most rounds of SVMs. Running out of them is a `ConvergenceWarning`.
    unknown_task : "shared" scores a new task with the tasks' mean model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ConvergingEstimator._parameter_constraints,
        "C": [Interval(Real, 0, np.inf, closed="neither")],
        "alpha": [Interval(Real, 0, np.inf, closed="left")],
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        C: float = 1.0,
        alpha: float = 1.0,
        standardize: bool = True,
        tol: float = 1e-4,
        max_iter: int = 200,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.C = C
        self.alpha = alpha
        self.standardize = standardize
        self.tol = tol
        self.max_iter = max_iter
        self.unknown_task = unknown_task
        self.features = features

    @property
    def feature_chances_(self) -> np.ndarray:
        """Each feature's posterior chance of being used, by class beyond two classes."""
        return class_axis_first(self.model_.details["chances"][None])[..., 0, :]

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        self._require_own_weights(encoder)
        if source.schema.offset is not None:
            raise SettingsError("MED takes no offset")
        source, classes = encoded(source, encoder), None
        if len(source.schema.target) > 1:
            source, classes = signed_columns(source)
        blocks = _all_rows(source)
        require_rows(len(blocks))
        X = np.vstack([dense(block.X) for block in blocks], dtype=float)
        weight = np.concatenate([block.weights for block in blocks])
        tasks, task = _coded(blocks, "task")
        if classes is None:
            classes, label = _coded(blocks, "y")
            labels.require_two_classes(classes)
        else:
            label = np.concatenate([block.y > 0 for block in blocks])
        # Centring changes nothing, as intercepts are free, but LIBSVM is the quicker for it.
        scaler = StandardScaler(with_std=self.standardize, copy=False)
        scaler.set_output(transform="default").fit(X, None, weight)
        X, members = scaler.transform(X), np.split(task.argsort(), np.bincount(task).cumsum()[:-1])
        fits = []
        with serial_blas():
            for positive in range(len(classes))[labels.positive_classes(classes)]:
                y = np.where(label == positive, 1.0, -1.0)
                problems = [Task(X[rows], y[rows], self.C * weight[rows]) for rows in members]
                fits.append(select_features(problems, self.alpha, self.tol, self.max_iter))
        slopes = np.stack([fit.slopes for fit in fits], axis=1)
        slopes /= scaler.scale_ if self.standardize else 1
        intercepts = np.stack([fit.intercepts for fit in fits], axis=1) - slopes @ scaler.mean_
        details = self._convergence(fits) | {
            "chances": np.stack([fit.chances for fit in fits]),
            "task_rows": np.bincount(task),
        }
        coefficients = with_mean_task(slopes, intercepts)
        return self._model(
            encoder, tasks, coefficients, scaler.mean_, classes=classes, details=details
        )


def _all_rows(source: Source) -> list[Block]:
    """Checked blocks, without the rows of weight zero."""
    schema = source.schema
    size = 8 * (source.n_rows or 0) * len(schema.numeric) or sum(p.nbytes for p in source.parts)
    remedy = "MTLFeatClassifier and DirtyClassifier do not hold the rows."
    require_memory(4 * size * len(schema.target), "MED", remedy)
    source = columns_as_tasks(source) if len(schema.target) > 1 else source
    return scan(source, partial(_checked, schema.numeric), chained)


def _checked(names: tuple[str, ...], blocks: Iterator[Block]) -> list[Block]:
    kept = []
    for block in blocks:
        block.require_finite(block.X, names)
        kept.append(block.counted())
    return list(filter(len, kept))


def _coded(blocks: list[Block], column: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels of a column, and each row's code."""
    if getattr(blocks[0], column) is None:
        return np.zeros(1, np.int64), np.zeros(sum(map(len, blocks)), np.intp)
    role = "class" if column == "y" else column
    codes, found = zip(*(labels.distinct(getattr(b, column), b, role) for b in blocks), strict=True)
    every, positions = labels.union(found, role)
    return every, np.concatenate([p[c] for p, c in zip(positions, codes, strict=True)])
