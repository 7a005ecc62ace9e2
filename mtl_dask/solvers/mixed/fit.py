"""The one fit: terms, under a family and sign constraints, to the statistics of some rows.

A Gaussian model with nested groupings needs one pass, or none if its statistics are known. Any
other family repeats that fit on rows that are weighted by their loss's curvature, and learns the
variances in the same rounds.
"""

from dataclasses import replace

import numpy as np

from mtl_dask.core.threads import serial_blas
from mtl_dask.errors import DataError
from mtl_dask.model.families import Family, Gaussian
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.drift import with_drift
from mtl_dask.solvers.mixed.hierarchy import NotNestedError
from mtl_dask.solvers.mixed.iteration import Iteration, Start
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.nesting import without_nesting
from mtl_dask.solvers.mixed.noise import shared_gap
from mtl_dask.solvers.mixed.responses import Targets
from mtl_dask.solvers.mixed.review import Review
from mtl_dask.solvers.mixed.series import TooManyLevelsError
from mtl_dask.solvers.mixed.signs import Signs
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.stopping import NAMED, Stopping
from mtl_dask.solvers.mixed.system import System
from mtl_dask.solvers.mixed.terms import Terms
from mtl_dask.solvers.mixed.wild import TaskWeights

#: Tasks' noise is worth a further pass over stored rows once its mean is this many times its
#: harmonic mean.
UNEVEN = 1.5
GAUSSIAN = Gaussian()


def fit(
    terms: Terms,
    design: Design,
    family: Family = GAUSSIAN,
    signs: Signs | None = None,
    standardization: Standardization | None = None,
    stopping: Stopping = NAMED,
    start: Start | None = None,
) -> Solution:
    """Under a link, the passes set out from any `start`."""
    may_filter = True
    while True:
        try:
            with serial_blas():
                own, rows = with_drift(terms, design, may_filter)
                if family.link == "identity":
                    return _fit_gaussian(own, rows, signs or {}, standardization, stopping)
                problem = own, rows.held(), family, signs or {}, standardization
                return Iteration(*problem, stopping).run(start)
        except TooManyLevelsError:
            may_filter = False
        except NotNestedError as error:
            if design.source is None:
                raise DataError(
                    f"the groups {design.chains[0][0]!r} and {error.name!r} are crossed, "
                    "so their model needs the rows and not only their moments"
                ) from None
            design = replace(
                design, chains=without_nesting(design.chains, error.name), statistics=None
            )


def _fit_gaussian(
    terms: Terms,
    design: Design,
    signs: Signs,
    standardization: Standardization | None,
    stopping: Stopping,
) -> Solution:
    design = design.held() if len(design.chains) > 1 and not design.statistics else design
    statistics = design.statistics or design.scan(terms, design.chains[0])
    learner = Learner(System.of(terms, design, statistics, standardization), GAUSSIAN, signs)
    passes = 2 * len(design.chains) - 1 + terms.is_filtered
    system, tolerance = learner.system, stopping.of_round(learner)
    has_noise = terms.task_noise and learner.learns
    if has_noise and terms.weighs_tasks and (weights := TaskWeights.of_cells(system.main)):
        precision = weights.of_levels(system.main.groupings[0].labels)
        if system.is_reweightable:
            learner.weigh(precision, cells=True)
        elif design.source is not None and len(learner.dispersion) == 1:
            rows = weights.applied_to(design)
            statistics = rows.scan(terms, rows.chains[0])
            learner.system = System.of(terms, rows, statistics, system.standardization)
            learner.weigh(precision)
            passes *= 2
    has_noise &= not stopping.is_trial
    if learner.learns:
        learner.learn(learner.learn_on_sample(tolerance), errors=has_noise)
    if has_noise:
        learner.noise = learner.noise_of_cells()
    if terms.correlated:
        learner.correlate(terms.shrinkage)
    learner.solve(stopping.accuracy(learner))
    if has_noise and not system.is_reweightable:
        learner.noise, reads = _noise_from_rows(learner, design)
        passes += reads
    solution = Solution.of([learner], GAUSSIAN, design, passes)
    if shift := _balancing_shift(learner):
        # The quiet tasks are now that much further from their predictions.
        bias = shift**2 * solution.row_weight / solution.dispersion[0]
        noise = None if solution.noise is None else solution.noise + bias
        return replace(solution, predictor=solution.predictor.shifted(shift), noise=noise)
    return solution


def _noise_from_rows(learner: Learner, design: Design) -> tuple[np.ndarray | None, int]:
    """And the passes that it took. Crossed or pooled cells only bound each task's errors."""
    if design.source is None or len(learner.dispersion) > 1:
        return None, 0
    bounds = learner.noise
    is_uneven = bounds is not None and bounds.mean() * (1 / bounds).mean() > UNEVEN
    if not (design.labels or is_uneven):
        return None, 0
    rows = replace(design, source=design.rows.map(Targets(GAUSSIAN, design.rows.schema)))
    return Review.of(learner, GAUSSIAN, rows).noise(learner), 1


def _balancing_shift(learner: Learner) -> float:
    """What weighing some tasks down has taken from the mean of all predictions."""
    if (precision := learner.precision) is None:
        return 0.0
    task = learner.system.main.groupings[0]
    # An intercept's prior balances the sum of its level's errors.
    intercepts = learner.estimate.deviations[task.name][:, -1, 0]
    gaps = intercepts / learner.priors.variances[task.name][-1]
    weight = task.weight / precision if learner.priors.precision is None else task.weight
    return shared_gap(gaps) / weight.sum()
