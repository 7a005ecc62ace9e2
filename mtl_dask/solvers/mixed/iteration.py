"""The fit under a link: Newton's method, with one pass over the rows for each step.

    minimise  E[−2 log p(y | η, φ, α)] + 2 KL(posterior ‖ prior)

The posterior is Gaussian, so this is the variational bound on the marginal likelihood. A pass
measures the first part, and replaces it by a least-squares problem with the same slopes. The
coefficients, variances, dispersion and shape then all lower that problem's objective, by a known
gain. The next pass shows how much of the gain was real, and the step is halved until enough is.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_dask.model.families import Family, NegativeBinomial, Poisson
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import shape_step
from mtl_dask.solvers.mixed.elimination import PINNING
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.newton import Newton, Pass, Point, Step, centre_classes
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.review import Review
from mtl_dask.solvers.mixed.reweighting import (
    DEVIANCE,
    LONGEST_RESIDUAL,
    SHAPE,
    Reweighting,
    Starting,
    tallied,
)
from mtl_dask.solvers.mixed.signs import Signs
from mtl_dask.solvers.mixed.solution import Solution, predictor_of
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.stopping import FIRST_ACCURACY, STEP_ACCURACY, Stopping
from mtl_dask.solvers.mixed.system import System
from mtl_dask.solvers.mixed.terms import Terms
from mtl_dask.solvers.mixed.wild import TaskWeights

#: A step from other terms' predictor cannot be halved. So under a log link its working residuals
#: are at most this, and if it multiplies the deviance by more than this the fit starts afresh.
FIRST_RESIDUAL, FIRST_RISE = 4.0, 1.5
#: Only Poisson's likelihood holds a level's mean itself. In other families, a log-normal mean past
#: this variance would rest on a tail that no row has shown.
MOST_LOG_VARIANCE = 2.0


class Start(NamedTuple):
    """What an earlier fit of like rows found."""

    predictor: Predictor
    dispersion: float = 1.0


class Iteration:
    """It has one learner for each output."""

    def __init__(
        self,
        terms: Terms,
        design: Design,
        family: Family,
        signs: Signs,
        standardization: Standardization | None,
        stopping: Stopping,
    ) -> None:
        self.terms = terms
        self.given_rows = design
        self.passes = 0
        self.weights = None
        if terms.task_noise and terms.weighs_tasks and family.link == "log":
            self.weights = TaskWeights.of_rows(design, family)
            self.passes += 1
        self.design = self.weights.applied_to(design) if self.weights else design
        self.family = family
        self.signs = signs
        self.standardization = standardization
        self.stopping = stopping
        self.learners: list[Learner] = []
        self.row_weight = 1.0
        #: The most that a step may change the log of a variance.
        self.reach = np.inf
        #: Whether the deviance is averaged over the posterior, or taken at its mode.
        self.averaged = family.link != "softmax" and any(term.is_learned for term in terms.terms)

    def run(self, start: Start | None) -> Solution:
        found = start and self._begin_at(start)
        step, converged = self._descend(found or self._begin_afresh())
        for learner in self.learners:
            learner.converged = converged
        review, first = None, self.learners[0]
        if self.family.link == "log" and first.learns:
            if not isinstance(self.family, Poisson):
                first.limit_level_variances(MOST_LOG_VARIANCE)
            review = Review.of(first, self.family, self.given_rows)
            self.passes += 1
            first.noise = review.noise(first) if self.terms.task_noise else None
        solution = Solution.of(self.learners, self.family, self.design, self.passes)
        objective = step.deviance + step.change + self._penalty()
        solution = replace(
            solution,
            averaged=self.averaged,
            row_weight=self.row_weight,
            objective=objective,
            gain=step.gain,
        )
        return review.applied_to(solution, self.terms.shrinkage > 0) if review else solution

    def _begin_afresh(self) -> list[Pass]:
        """Fit a guess of the predictor, and read the rows there."""
        self.learners = []
        typical = self.design.typical_target
        assert typical is not None
        self.passes += 1
        for output in range(len(typical)):
            starting = Starting(self.family, typical, output)
            rows = self.design.mapped(starting, ("the target",))
            learner = self._learner(rows, rows.scan(self.terms, rows.chains[0]))
            learner.solve(FIRST_ACCURACY)
        levels = learner.system.main.groupings[0]
        weight = levels.weight if learner.precision is None else levels.weight / learner.precision
        self.row_weight = weight.sum() / levels.observations.sum() / starting.weight
        return self._read_at(self._point())

    def _begin_at(self, start: Start) -> list[Pass] | None:
        """Take a first step from other terms' predictor, and read the rows there if it is sound."""
        # The pass weighs rows by curvature, which must not move the priors' scale.
        standardization, row_weight = self.given_rows.scale()
        self.standardization = self.standardization or standardization
        self.row_weight = 1.0 if self.design.rows.schema.frequency_weights else row_weight
        predictor = start.predictor.with_codes(self.design.labels)
        longest = FIRST_RESIDUAL if self.family.link == "log" else LONGEST_RESIDUAL
        before = self._read(predictor, self.family, start.dispersion, longest)
        for rows, statistics, _ in before:
            learner = self._learner(rows, statistics)
            learner.hold_dispersion(start.dispersion)
            if learner.learns:
                learner.measure(self.stopping.of_pass([learner]))
            learner.solve(FIRST_ACCURACY, is_measured=learner.learns)
        after = self._read_at(self._point())
        return after if _deviance(after) <= FIRST_RISE * _deviance(before) else None

    def _learner(self, rows: Design, statistics: Statistics) -> Learner:
        system = System.of(self.terms, rows, statistics, self.standardization)
        self.standardization = system.standardization
        learner = Learner(system, self.family, self.signs, len(self.learners))
        if self.weights:
            learner.weigh(self.weights.of_levels(system.main.groupings[0].labels))
        self.learners.append(learner)
        return learner

    def _descend(self, found: list[Pass]) -> tuple[Step, bool]:
        """From the present point's pass. Returns the last step, and whether it was short enough."""
        step = self._step(self._point(), found)
        while step.gain + step.forgone >= (tolerance := self._tolerance(step)):
            if self.passes >= self.stopping.most_passes:
                # Nothing has shown this step to be sound.
                self._move_to(step.origin)
                return step, False
            found = self._read_at(step.end)
            if step.stands(_deviance(found)):
                self._move_to(step.end)
                last, step = step, self._step(step.end, found)
                self.reach = step.next_reach(last, self.reach)
            elif (step := step.halved()).gain < tolerance:
                # No step in Newton's direction gains the tolerance.
                self._move_to(step.origin)
                return step, True
        if step.forgone and not self.stopping.is_trial:
            # A step that is too short to need a check still makes the variances more exact.
            for learner in self.learners:
                learner.take(learner.propose())
                learner.solve(STEP_ACCURACY)
        return step, True

    def _read_at(self, point: Point) -> list[Pass]:
        predictor = predictor_of(self.learners, point.estimates)
        return self._read(predictor, point.family, point.dispersion, LONGEST_RESIDUAL)

    def _read(
        self, predictor: Predictor, family: Family, dispersion: float, longest: float
    ) -> list[Pass]:
        assert self.design.typical_target is not None
        self.passes += 1
        schema, found = self.design.rows.schema, []
        for output in range(len(self.design.typical_target)):
            reweighting = Reweighting(
                family,
                predictor,
                output,
                self.averaged,
                None if self.terms.dispersion else dispersion,
                schema.frequency_weights,
                longest,
            )
            rows = reweighting.applied_to(self.design)
            found.append(Pass(rows, *tallied(rows, self.terms, reweighting.columns)))
        return found

    def _step(self, origin: Point, found: Sequence[Pass]) -> Step:
        deviance, shape_gain = _deviance(found), 0.0
        if isinstance(self.family, NegativeBinomial) and not self.terms.dispersion:
            sums = [found[0].tally.sums[column] for column in SHAPE]
            self.family, shape_gain = shape_step(self.family, deviance, sums)
        parts = []
        for learner, (rows, statistics, tally) in zip(self.learners, found, strict=True):
            system = System.of(self.terms, rows, statistics, self.standardization)
            learner.variances.keep_within(self.reach)
            newton = Newton(learner, tally, self.stopping, self.averaged, shape_gain)
            parts.append(newton.advance(system))
        if self.family.link == "softmax":
            centre_classes(self.learners)
        change, gain, forgone = np.sum(parts, axis=0)
        return Step(origin, self._point(), deviance, change - shape_gain, gain, forgone)

    def _tolerance(self, step: Step) -> float:
        if self.learners[0].learns:
            return self.stopping.of_pass(self.learners, step.deviance / step.end.dispersion)
        # A pinned slope gives way a little, which leaves the gain a floor.
        relative = max(self.stopping.relative, 10 / PINNING if self.signs else 0.0)
        return relative * (step.deviance + self._penalty()) / step.end.dispersion

    def _penalty(self) -> float:
        return sum(learner.penalty(learner.estimate) for learner in self.learners)

    def _point(self) -> Point:
        return Point(
            [learner.estimate for learner in self.learners],
            [learner.variances.values.copy() for learner in self.learners],
            float(self.learners[0].dispersion[0]),
            self.family,
        )

    def _move_to(self, point: Point) -> None:
        self.family = point.family
        for k, learner in enumerate(self.learners):
            learner.move_to(point.estimates[k], point.variances[k], point.dispersion)


def _deviance(found: Sequence[Pass]) -> float:
    return float(sum(each.tally.sums[DEVIANCE] for each in found))
