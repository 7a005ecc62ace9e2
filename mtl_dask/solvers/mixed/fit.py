"""The one fit: terms, under a family and sign constraints, to the statistics of some rows.

A Gaussian model with nested groupings needs one pass, or none if its statistics are known. Any
other family repeats that fit on rows that are weighted by their loss's curvature, and learns the
variances in the same rounds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.threads import serial_blas
from mtl_dask.errors import DataError, require_rows
from mtl_dask.model.families import Family, Gaussian
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.crossed import Estimate
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.drift import with_drift
from mtl_dask.solvers.mixed.hierarchy import NotNestedError
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.nesting import without_nesting
from mtl_dask.solvers.mixed.noise import TaskNoise
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.reweighting import Reweighting, Starting, Tally, Targets
from mtl_dask.solvers.mixed.series import TooManyLevelsError
from mtl_dask.solvers.mixed.signs import Signs
from mtl_dask.solvers.mixed.solution import Solution, predictor_of
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.system import System
from mtl_dask.solvers.mixed.terms import SHARED, Terms

#: With learned variances, the tolerance grows after the first so many passes.
MOST_PASSES, PATIENT_PASSES = 100, 6
#: Rounds of the variances in each pass, and the passes in which the tasks' noise may change.
ROUNDS_PER_PASS, NOISE_PASSES = 3, range(3, 7)
#: Tasks' noise is worth further passes over stored rows once equal weights waste half the data.
WASTEFUL = 2.0
#: Of crossed coefficients, relative to their size.
ACCURACY, EXACT = 1e-5, 1e-11
GAUSSIAN = Gaussian()


def fit(
    terms: Terms,
    design: Design,
    family: Family = GAUSSIAN,
    signs: Signs | None = None,
    standardization: Standardization | None = None,
    looseness: float = 1.0,
    start: Predictor | None = None,
    most_passes: int = MOST_PASSES,
) -> Solution:
    """`looseness` multiplies the tolerances, for a fit that only has to show what matters.

    Under a link, the passes set out from the `start`, such as the predictor of an earlier fit.
    """
    may_filter = True
    while True:
        try:
            with serial_blas():
                own, rows = with_drift(terms, design, may_filter)
                if family.link == "identity":
                    return _fit_gaussian(own, rows, signs or {}, standardization, looseness)
                iteration = _Iteration(own, rows.held(), family, looseness)
                iteration.begin(signs or {}, standardization, start)
                return iteration.run(most_passes)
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


def _tolerance(learner: Learner, looseness: float) -> float:
    """The gain in deviance that is not worth another round. Small problems can afford all."""
    levels = sum(len(grouping.labels) for grouping, _ in learner.system.groupings.values())
    if not learner.terms.shrinkage:
        # Probes leave noise in the gradient.
        return looseness * (1e-6 if learner.system.crossing and levels > 100 else 1e-13 * levels)
    # A loose fit is for prediction, to which only a share of the whole deviance matters.
    share = min(5e-6 * (looseness - 1), 3e-3)
    if looseness < 100 and any(term.drift for term in learner.terms.terms):
        # Forecasts hang on variances that hardly change the fit to the past.
        share = 0.0
    return max(looseness * max(1e-4, 2e-5 * levels), share * learner.system.main.observations)


def _first_system(terms: Terms, design: Design, standardization: Standardization | None) -> System:
    statistics = design.statistics or design.scan(terms, design.chains[0])
    require_rows(len(statistics.counts.cells))
    return System.of(
        terms, design, statistics, standardization or Standardization.of(statistics.pooled)
    )


def _fit_gaussian(
    terms: Terms,
    design: Design,
    signs: Signs,
    standardization: Standardization | None,
    looseness: float,
) -> Solution:
    design = design.held() if len(design.chains) > 1 and not design.statistics else design
    noise = TaskNoise(design.noise)
    if noise.precision is not None:
        weigh = partial(_weighted_by_level, design.task, design.chains[0][0], noise.precision)
        design = design.mapped(weigh, design.rows.schema.target)
    learner = Learner(_first_system(terms, design, standardization), GAUSSIAN, signs)
    learner.noise = noise
    tolerance, passes = _tolerance(learner, looseness), 2 * len(design.chains) - 1
    passes += terms.is_filtered
    accuracy = min(ACCURACY * looseness**1.3, 3e-3) if learner.variances.learned.any() else EXACT
    if learner.learns:
        own_noise = terms.task_noise and learner.system.is_reweightable
        learner.learn(learner.learn_on_sample(tolerance, own_noise), own_noise=own_noise)
    if terms.correlated:
        learner.correlate(terms.shrinkage)
    learner.solve(accuracy)
    if terms.task_noise and learner.learns and _needs_rows_for_noise(learner, design):
        design = replace(design, source=design.rows.map(Targets(GAUSSIAN)))
        # A wild task first shows itself, and the others' noise shows once it is set aside.
        for updates_left in (True, True, False):
            weighted = _reweighted(
                design, learner, predictor_of([learner], [learner.estimate]), GAUSSIAN, 0
            )
            statistics, tally = _scan(weighted, terms)
            passes += 1
            if learner.noise.variances is not None:
                learner.system = System.of(
                    terms, weighted, statistics, learner.system.standardization
                )
                learner.learn(tolerance)
                learner.solve(accuracy)
            noise = learner.noise_from(tally.task_errors / _precision(learner))
            if not updates_left or noise.distance(learner.noise) < 0.15:
                break
            learner.noise = noise
    return Solution.of([learner], GAUSSIAN, design, passes)


def _weighted_by_level(task: str, group: str, precision: np.ndarray, block: Block) -> Block:
    return replace(block, weight=block.weights * precision.take(group_column(task, group, block)))


def _needs_rows_for_noise(learner: Learner, design: Design) -> bool:
    """Cells that cannot be reweighted still bound each task's noise, by its own fit's errors."""
    if learner.system.is_reweightable or design.source is None or len(learner.dispersion) > 1:
        return False
    learner.measure(1.0, errors=True)
    task = learner.system.main.groupings[0]
    variances = learner.noise_from(learner.evidence[task.name].level_errors).variances
    if variances is None:
        return False
    share = task.weight / task.weight.sum()
    return bool((share @ variances) * (share @ (1 / np.maximum(variances, 0.25))) > WASTEFUL)


class _Iteration:
    """Iteratively reweighted least squares, with one learner for each output."""

    def __init__(self, terms: Terms, design: Design, family: Family, looseness: float) -> None:
        self.terms, self.design, self.family, self.looseness = terms, design, family, looseness
        self.passes, self.learners, self.row_weight = 1, list[Learner](), 1.0

    def begin(
        self, signs: Signs, standardization: Standardization | None, start: Predictor | None
    ) -> None:
        """The first pass."""
        terms, design, family, looseness = self.terms, self.design, self.family, self.looseness
        typical, start = design.typical_target, start and start.with_codes(design.labels)
        assert typical is not None
        if start is not None:
            # That pass weighs rows by curvature, which must not move the priors' scale.
            found, row_weight = design.scale()
            standardization = standardization or found
            self.row_weight = 1.0 if design.rows.schema.frequency_weights else row_weight
        for output in range(len(typical)):
            if start is None:
                first = design.mapped(Starting(family, typical, output), ("the target",))
                statistics = first.scan(terms, design.chains[0])
            else:
                step = Reweighting(
                    family, start, output, any(term.is_learned for term in terms.terms)
                )
                statistics, _ = _scan(first := design.mapped(step, step.columns), terms)
            system = _first_system(terms, replace(first, statistics=statistics), standardization)
            learner, standardization = Learner(system, family, signs), system.standardization
            if start is not None and learner.learns:
                learner.learn(100 * _tolerance(learner, looseness), ROUNDS_PER_PASS)
            if start is None:
                self.row_weight = system.main.row_weight
            learner.solve(1e-2)
            self.learners.append(learner)
        self.learns = self.learners[0].learns

    def run(self, most_passes: int) -> Solution:
        learners, converged = self.learners, False
        estimates = accepted = [learner.estimate for learner in learners]
        least, halvings, deviances = np.inf, 0, list[float]()
        objective = decrement = np.nan
        while self.passes < most_passes and not converged:
            self.passes += 1
            predictor = predictor_of(learners, estimates)
            designs = [
                _reweighted(self.design, each, predictor, self.family, k)
                for k, each in enumerate(learners)
            ]
            statistics, tallies = zip(
                *(_scan(design, self.terms) for design in designs), strict=True
            )
            deviance = sum(tally.deviance for tally in tallies)
            objective = deviance + self._penalty(estimates)
            # Averaging over the posterior, and new variances, move the objective a little too.
            slack = 0.03 if self.learns else 1e-9
            if halvings < 10 and not objective <= (least + self._penalty(accepted)) * (1 + slack):
                estimates, halvings = list(map(_halfway, accepted, estimates)), halvings + 1
                continue
            accepted, least, halvings = estimates, deviance, 0
            steps = map(self._advance, learners, designs, statistics, tallies, accepted)
            decrements, settled = zip(*steps, strict=True)
            converged, decrement = all(settled), sum(decrements)
            estimates = [learner.estimate for learner in learners]
            if self.family.link == "softmax":
                _centre_classes(learners)
            # Pinned slopes leave the decrement a floor.
            converged |= bool(deviances) and abs(deviance - deviances[-1]) <= 1e-12 * deviance
            deviances.append(deviance)
            if self.learns and len(deviances) > 3 and np.diff(deviances[-3:]).prod() < 0:
                # The dispersion and the means can drive each other back and forth.
                estimates = list(map(_halfway, accepted, estimates))
            family = (
                self.family.with_shape(tallies[0].shape)
                if self.terms.dispersion is None
                else self.family
            )
            if self._changes_weights(family, tallies[0]) and self.passes < 3 * PATIENT_PASSES:
                least, converged = np.inf, False
        for learner in learners:
            learner.converged = converged
        solution = Solution.of(learners, self.family, self.design, self.passes)
        return replace(
            solution,
            row_weight=self.row_weight,
            objective=objective - decrement,
            decrement=decrement,
        )

    def _penalty(self, estimates: Sequence[Estimate]) -> float:
        return sum(map(Learner.penalty, self.learners, estimates))

    def _advance(
        self,
        learner: Learner,
        design: Design,
        statistics: Statistics,
        tally: Tally,
        earlier: Estimate,
    ) -> tuple[float, bool]:
        """One Newton step. Returns its decrement, and whether it was too short to matter."""
        centre = learner.system.main.centre[-1]
        learner.system = System.of(self.terms, design, statistics, learner.system.standardization)
        earlier.shared[-1] += centre - learner.system.main.centre[-1]
        gain = 0.0
        if self.learns:
            gain = learner.learn(100 * _tolerance(learner, self.looseness), ROUNDS_PER_PASS)
        learner.solve(100 * ACCURACY if self.learns else EXACT)
        squares = float(learner.estimate.squares[0])
        decrement = tally.squares + learner.penalty(earlier) - squares
        if not self.learns:
            return decrement, decrement < 1e-14 * self.looseness * squares
        assert learner.sums is not None
        enough = self.looseness**0.5 * (0.01 + 5e-4 * learner.sums.edf.sum())
        # Variances that separate classes creep up for ever, and change no prediction.
        enough *= 1.5 ** max(self.passes - PATIENT_PASSES, 0)
        return decrement, bool(decrement / learner.dispersion[0] + gain < enough)

    def _changes_weights(self, family: Family, tally: Tally) -> bool:
        """Take on a new shape and new task noise, where they differ enough to matter."""
        learner, changes = self.learners[0], False
        shapes = [np.log(list(vars(each).values())) for each in (family, self.family)]
        if np.abs(shapes[0] - shapes[1]).sum() > 0.01:
            # The first residuals are too rough to set a shape by, but not to show that it is off.
            self.family, changes = family if self.passes > 2 else self.family, True
        if self.terms.task_noise and self.learns and self.passes in NOISE_PASSES:
            noise = learner.noise_from(tally.task_errors / _precision(learner))
            if noise.distance(learner.noise) > 0.05:
                learner.noise, changes = noise, True
        return changes


def _centre_classes(learners: Sequence[Learner]) -> None:
    """What all classes have in common changes no probability, so take it where it costs least."""
    for name, (_, hierarchy) in [(SHARED, (None, None)), *learners[0].system.groupings.items()]:
        columns = slice(-1) if hierarchy is None else hierarchy.random_columns
        values = [
            each.estimate.deviations[name] if name else each.estimate.shared[:-1]
            for each in learners
        ]
        precisions = np.array([1 / each.priors.variances[name][columns, None] for each in learners])
        common = sum(
            share * own
            for share, own in zip(precisions / precisions.sum(axis=0), values, strict=True)
        )
        for own in values:
            own -= common


def _precision(learner: Learner) -> np.ndarray | float:
    return 1.0 if learner.noise.precision is None else learner.noise.precision


def _reweighted(
    design: Design, learner: Learner, predictor: Predictor, family: Family, output: int
) -> Design:
    task, precision = learner.system.main.groupings[0], learner.noise.precision
    by_label = None if precision is None else precision[np.argsort(task.labels)]
    averaged = bool(learner.variances.learned.any())
    step = Reweighting(family, predictor, output, averaged, task.name, by_label)
    return design.mapped(step, step.columns)


def _scan(design: Design, terms: Terms) -> tuple[Statistics, Tally]:
    """The moments of the features and the working target, and what else the pass added up."""
    statistics = design.scan(terms, design.chains[0])
    return statistics.view(partial(Moments.leading, width=terms.n_features + 1)), Tally.of(
        statistics
    )


def _halfway(first: Estimate, second: Estimate) -> Estimate:
    deviations = {
        name: (own + second.deviations[name]) / 2 for name, own in first.deviations.items()
    }
    return Estimate((first.shared + second.shared) / 2, deviations, second.squares)
