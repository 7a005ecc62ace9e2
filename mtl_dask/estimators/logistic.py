"""Multi-task logistic regression around a shared model."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes, positive_classes, require_two_classes
from mtl_dask.core.matrices import less_row
from mtl_dask.engine.label_columns import columns_as_tasks, signed_columns
from mtl_dask.engine.source import Source
from mtl_dask.estimators.base import PENALTY, Classifier, ProbabilisticClassifier
from mtl_dask.estimators.convergence import Convergence, IterativeEstimator
from mtl_dask.estimators.warm_start import carried_over
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import encoded
from mtl_dask.model import Coefficients, Model
from mtl_dask.model.effects import Effects
from mtl_dask.model.families import Binomial
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.fit import fit
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.responses import Targets
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.stopping import Stopping
from mtl_dask.solvers.mixed.targets import ClassWeight, class_factors, class_totals
from mtl_dask.solvers.mixed.terms import ABSENT, SHARED, Term, Terms
from mtl_dask.solvers.sparse.survey import FAR, survey

TASK = "task"
#: The rows cannot tell a single task from the shared model, so this λ keeps the two close.
ONE_TASK_LAM = 256.0


class MultiTaskLogistic(ProbabilisticClassifier, IterativeEstimator):
    """The penalty of `MultiTaskPSVC` under logistic loss, one class against the rest.

        ½‖w₀‖² + ν Σₜ Σᵢ cᵢ log(1 + exp(−yᵢ zᵢ·θₜ)) + (λ/2T) Σₜ ‖θₜ − θ₀‖²

    Parameters
    ----------
    task_column : name or position of the column of X that holds each row's task.
    nu : the weight of the loss. Larger fits the rows more closely.
    lam : the pull of each task toward the shared model. "auto" learns either from the data.
    standardize : penalise features as if scaled to unit variance. `coef_` keeps their units.
    class_weight : "balanced" gives each class the same total weight within each task; a dict
        gives each class's factor.
    tol : stop once the objective is within this share of its minimum.
    max_iter : the most Newton steps. Running out of them is a `ConvergenceWarning`.
    warm_start : start from the fitted model, matching tasks and features by name.
    unknown_task : "shared" scores a new task with the shared model; "error" refuses it.
    features : settings for encoding columns, as in a pipeline file's `features` section.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Classifier._parameter_constraints,
        **IterativeEstimator._parameter_constraints,
        "nu": PENALTY,
        "lam": PENALTY,
    }

    def __init__(
        self,
        task_column: int | str | None = None,
        nu: float | str = "auto",
        lam: float | str = "auto",
        standardize: bool = True,
        class_weight: ClassWeight = None,
        tol: float = 1e-8,
        max_iter: int = 100,
        warm_start: bool = False,
        unknown_task: str = "shared",
        features: dict[str, Any] | None = None,
    ) -> None:
        self.task_column = task_column
        self.nu = nu
        self.lam = lam
        self.standardize = standardize
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.unknown_task = unknown_task
        self.features = features

    @property
    def nu_(self) -> float:
        return float(self.model_.details["nu"])

    @property
    def lam_(self) -> float:
        return float(self.model_.details["lam"] or 0)

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        rows, classes = encoded(source, encoder), None
        if len(rows.schema.target) > 1:
            rows, classes = signed_columns(rows)
            rows = columns_as_tasks(rows)
        found = survey(rows, classes=True, folds=1, complete=False)
        counts = found.moments if classes is None else found.moments.with_classes(np.array([-1, 1]))
        require_two_classes(classes := counts.classes if classes is None else classes)
        tasks, n = counts.tasks, len(encoder.names)
        # Far from zero, a feature would leave rounding in the scores that no step can remove.
        shift = found.centre * (self.standardize & (np.abs(found.centre) > FAR * found.deviation))
        rows = rows.map(partial(_shifted, shift)) if shift.any() else rows
        standardization = Standardization.from_deviation(
            found.centre - shift, np.zeros(n), found.deviation
        )
        design = _design(rows, counts, self.class_weight).held()
        solve = partial(fit, design=design, family=Binomial(), standardization=standardization)

        start, passes = None, 1
        if self.warm_start and hasattr(self, "model_"):
            earlier = carried_over(self.model_, encoder, tasks, classes)
            start = _start(tasks, _moved(earlier, shift))
        nu, lam = (None if value == "auto" else float(value) for value in (self.nu, self.lam))
        lam = lam or (ONE_TASK_LAM if len(tasks) == 1 else None)
        if not (nu and lam):
            deviations = None if len(tasks) > 1 else ABSENT
            learned = solve(self._terms(encoder, nu, deviations), start=start)
            nu, lam = _penalties(learned, len(tasks), nu, lam)
            start = _start(tasks, learned.task_coefficients(n))
            passes += learned.passes
        solution = solve(
            self._terms(encoder, nu, nu * len(tasks) / lam),
            start=start,
            stopping=Stopping(relative=self._tol, most_passes=self.max_iter + 1),
        )
        # The deviance is twice the loss.
        objective = nu * solution.objective / 2
        gap = solution.gain / solution.objective
        details = self._convergence([Convergence(objective, gap, solution.passes - 1)])
        details |= {"nu": nu, "lam": lam, "passes": passes + solution.passes}
        details |= {"task_rows": counts.task_rows}
        coefficients = _moved(solution.task_coefficients(n), -shift)
        calibration = np.tile([1.0, 0.0], (coefficients.slopes.shape[1], 1))
        fields = {"classes": classes, "calibration": calibration, "details": details}
        return self._model(encoder, tasks, coefficients, found.centre, **fields)

    def _terms(self, encoder: Encoder, shared: float | None, deviations: float | None) -> Terms:
        """With these variances, or None for those to learn."""
        n = len(encoder.names)
        scaling: Any = "column" if self.standardize else "none"
        random = tuple(j for j in range(n + 1) if j not in encoder.shared_only)
        terms = (
            Term(SHARED, "slopes", tuple(range(n)), shared, scaling=scaling),
            Term(TASK, "coefficients", random, deviations, scaling=scaling),
        )
        return Terms(n, (TASK,), terms, centred=self.standardize)


def _design(rows: Source, counts: Moments, class_weight: ClassWeight) -> Design:
    totals = class_totals(counts.task, counts.label, counts.cells.weight, counts)
    factors = class_factors(totals, counts.classes, class_weight, keep_totals=True)
    targets = Targets(Binomial(), rows.schema, LabelCodes("class", counts.classes))
    if class_weight:
        tasks = None if rows.schema.task is None else LabelCodes("task", counts.tasks)
        targets = replace(targets, class_factors=factors, tasks=tasks)
    weights = (totals * factors).sum(axis=0)
    rates = weights[positive_classes(counts.classes)] / weights.sum()
    return Design(rows.map(targets), TASK, ((TASK,),), typical_target=rates)


def _shifted(shift: np.ndarray, block: Block) -> Block:
    return replace(block, X=less_row(block.X, shift))


def _moved(coefficients: Coefficients, origin: np.ndarray) -> Coefficients:
    slopes, intercepts = coefficients
    return Coefficients(slopes, intercepts + slopes @ origin)


def _start(tasks: np.ndarray, coefficients: Coefficients) -> Start:
    columns, variance = np.arange(coefficients.slopes.shape[2]), 0 * coefficients.intercepts
    return Start(Predictor(TASK, {TASK: Effects(TASK, tasks, columns, coefficients, variance)}))


def _penalties(
    learned: Solution, tasks: int, nu: float | None, lam: float | None
) -> tuple[float, float]:
    """ν is the shared slopes' variance, and νT/λ that of the deviations.

    Classes, and under a given λ both terms, count by their effective degrees of freedom.
    """
    variances, edf = learned.variances, learned.edf + 1e-300
    if lam:
        return float(np.average(variances * [[1], [lam / tasks]], weights=edf)), lam
    shared, deviations = np.average(variances, axis=1, weights=edf).tolist()
    return nu or shared, (nu or shared) * tasks / deviations
