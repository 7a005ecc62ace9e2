"""MTL-FEAT and GMTL-FEAT: tasks that share a few learned directions, or a few features."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from mtl_dask.core.labels import require_two_classes
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import Source
from mtl_dask.errors import require_rows
from mtl_dask.estimators.base import (
    PENALTY,
    Classifier,
    Regressor,
    class_axis_first,
)
from mtl_dask.estimators.convergence import ConvergingEstimator
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.planning import Plan, PlanningEstimator
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.selection.cross_validation import FOLDS
from mtl_dask.selection.gamma import validate_gamma
from mtl_dask.solvers.comparison.grouping import minimise_in_groups
from mtl_dask.solvers.comparison.trace_norm import (
    ADMMSolver,
    FeatureNorm,
    Minimum,
    SquaredError,
    TraceNorm,
    in_original_units,
)
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure


class FeatureLearner(ConvergingEstimator, PlanningEstimator):
    gamma: float | str
    intercept: str
    standardize: bool
    norm = "trace"
    groups = 1
    seed = 0

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ConvergingEstimator._parameter_constraints,
        "gamma": PENALTY,
        "norm": [StrOptions({"trace", "l21"})],
        "groups": [Interval(Integral, 1, None, closed="left")],
        "seed": [Interval(Integral, 0, None, closed="left")],
        "intercept": [StrOptions({"free", "penalized"})],
    }

    @property
    def gamma_(self) -> float:
        return float(self.model_.details["gamma"])

    def plan(self, source: Source, encoder: Encoder, earlier: Model | None = None) -> Plan:
        self._require_own_weights(encoder)
        folds = FOLDS if self.gamma == "auto" else 1
        # The norm couples all tasks, so their moments must be in one process.
        one_pass = OnePass(encoder, is_classifier(self), folds=folds, may_shard=False)
        return Plan(
            one_pass,
            lambda known: self._solve((known or one_pass.statistics(source)).gathered(), encoder),
        )

    def _solve(self, moments: Moments, encoder: Encoder) -> Model:
        classes = moments.classes if is_classifier(self) else None
        require_rows(len(moments.cells))
        require_two_classes(classes)
        structure = Structure("none", self.intercept == "free", self.standardize)
        with serial_blas():
            if self.gamma == "auto":
                gamma = validate_gamma(moments, structure, self._path)
            else:
                gamma = float(self.gamma)
            problem = IsotropicProblem.of(moments, structure)
            solutions = next(self._path(problem, [gamma], self.tol))
        details = self._convergence(solutions) | {
            "gamma": gamma,
            "groups": np.stack([solution.groups for solution in solutions], axis=1),
            "task_rows": moments.task_rows,
        }
        coefficients = in_original_units(problem, solutions)
        means = moments.feature_means()
        return self._model(
            encoder, moments.tasks, coefficients, means, classes=classes, details=details
        )

    def _path(
        self, problem: IsotropicProblem, gammas: Iterable[float], tol: float
    ) -> Iterator[list[Minimum]]:
        """For each γ in turn, the solution for each output."""
        norm = TraceNorm() if self.norm == "trace" else FeatureNorm()
        solvers = [
            ADMMSolver(errors, norm, tol, self.max_iter) for errors in SquaredError.of(problem)
        ]
        count = min(self.groups, problem.n_tasks)
        for gamma in gammas:
            yield [minimise_in_groups(solver, gamma, count, self.seed) for solver in solvers]


class _Ungrouped(FeatureLearner):
    def __init__(
        self,
        task_column: int | str | None = None,
        gamma: float | str = "auto",
        norm: str = "trace",
        intercept: str = "free",
        standardize: bool = True,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.gamma = gamma
        self.norm = norm
        self.intercept = intercept
        self.standardize = standardize
        self.tol = tol
        self.max_iter = max_iter
        self.unknown_task = unknown_task
        self.features = features


class _Grouped(FeatureLearner):
    def __init__(
        self,
        task_column: int | str | None = None,
        gamma: float | str = "auto",
        groups: int = 2,
        seed: int = 0,
        intercept: str = "free",
        standardize: bool = True,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.gamma = gamma
        self.groups = groups
        self.seed = seed
        self.intercept = intercept
        self.standardize = standardize
        self.tol = tol
        self.max_iter = max_iter
        self.unknown_task = unknown_task
        self.features = features

    @property
    def groups_(self) -> np.ndarray:
        """Each task's group, behind a class axis for more than two classes."""
        return class_axis_first(self.model_.details["groups"])


class MTLFeat(Regressor, _Ungrouped):
    """Multi-task feature learning (Argyriou, Evgeniou and Pontil, 2008), from one pass.

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    gamma : the penalty on the squared norm of all tasks' weights. "auto" cross-validates it.
    norm : "trace" makes tasks share a few directions; "l21" a few features (variable selection).
    intercept : "free" leaves each task's unpenalised; "penalized" treats it as one more feature.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    tol : stop once the objective is within this share of its minimum.
    max_iter : the most ADMM steps. Running out of them is a `ConvergenceWarning`.
    unknown_task : "shared" scores a new task with the tasks' mean model; "error" refuses it.
    features : settings for encoding columns. The Gaussian map gives the kernel form.
    """


class MTLFeatClassifier(Classifier, _Ungrouped):
    """`MTLFeat` on ±1 targets, one class against the rest."""


class GMTLFeat(Regressor, _Grouped):
    """Feature learning within groups of tasks, which it finds (Kang, Grauman and Sha, 2011).

    It takes the parameters of `MTLFeat` but for `norm`, and

    groups : how many groups there may be. One gives `MTLFeat`.
    seed : for the random starts of the grouping, which finds a local minimum.
    """


class GMTLFeatClassifier(Classifier, _Grouped):
    """`GMTLFeat` on ±1 targets, one class against the rest."""
