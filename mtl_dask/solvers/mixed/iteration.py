"""The fit under a link: Newton's method, with one pass over the rows for each step.

    minimise  E[−2 log p(y | η, φ, α)] + 2 KL(posterior ‖ prior)

The posterior is Gaussian, so this is the variational bound on the marginal likelihood. A pass
measures the first part, and replaces it by a least-squares problem with the same slopes. The
coefficients, variances, dispersion and shape then all lower that problem's objective, by a known
gain. The next pass shows how much of the gain was real, and the step is halved until enough is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.model.families import Family, NegativeBinomial, Poisson
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.crossed import Estimate
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import Deviance, shape_step
from mtl_dask.solvers.mixed.elimination import PINNING
from mtl_dask.solvers.mixed.learner import MOST_ROUNDS, Learner
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.review import Review
from mtl_dask.solvers.mixed.reweighting import (
    DEVIANCE,
    DOF,
    LONGEST_RESIDUAL,
    SHAPE,
    SKEW,
    Reweighting,
    Starting,
    Tally,
    tallied,
)
from mtl_dask.solvers.mixed.signs import Signs
from mtl_dask.solvers.mixed.solution import Solution, predictor_of
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.stopping import EXACT, Stopping
from mtl_dask.solvers.mixed.system import System
from mtl_dask.solvers.mixed.terms import SHARED, Terms
from mtl_dask.solvers.mixed.wild import TaskWeights

#: A step stands if it brings this share of the gain that was expected of it.
SUFFICIENT = 0.25
#: A step from other terms' predictor cannot be halved. So its working residuals are at most this,
#: and if it multiplies the deviance by more than this the fit starts afresh.
FIRST_RESIDUAL, FIRST_RISE = 4.0, 1.5
#: Variances are learned until a round gains less than this share of the coefficients' own step.
FORCING = 0.5
#: While that step would remove this share of the deviance, the rows say nothing of variances yet.
UNSETTLED = 0.25
#: Of crossed coefficients, relative to their size: in the first step, and in the others.
FIRST_ACCURACY, ACCURACY = 1e-2, 1e-3
#: The least dispersion, as a share of a row's working weight: a relative error of 1e-5.
ROUNDING = 1e-10
#: Only Poisson's likelihood holds a level's mean itself. In other families, a log-normal mean past
#: this variance would rest on a tail that no row has shown.
MOST_LOG_VARIANCE = 2.0


class Start(NamedTuple):
    """What an earlier fit of like rows found."""

    predictor: Predictor
    dispersion: float = 1.0


@dataclass(frozen=True)
class Point:
    """All that the objective depends on. The lists have an entry for each output."""

    estimates: list[Estimate]
    variances: list[np.ndarray]
    dispersion: float
    family: Family

    def halfway_to(self, other: Self) -> "Point":
        family = self.family
        if isinstance(family, NegativeBinomial) and isinstance(other.family, NegativeBinomial):
            family = NegativeBinomial(float(np.sqrt(family.alpha * other.family.alpha)))
        pairs = zip(self.variances, other.variances, strict=True)
        return Point(
            list(map(Estimate.halfway_to, self.estimates, other.estimates)),
            [np.sqrt(ours) * np.sqrt(theirs) for ours, theirs in pairs],
            float(np.sqrt(self.dispersion * other.dispersion)),
            family,
        )


@dataclass(frozen=True)
class Step:
    origin: Point
    end: Point
    #: The deviance at the origin, and by how much the least-squares problem says that it changes.
    deviance: float
    change: float
    #: The fall in the objective that this would mean.
    gain: float
    #: What the variances would still gain, by a step that was not worth taking yet.
    forgone: float

    def halved(self) -> "Step":
        end = self.origin.halfway_to(self.end)
        return replace(self, end=end, change=self.change / 2, gain=self.gain / 2)

    def stands(self, deviance: float) -> bool:
        """Given the deviance at its end."""
        shortfall = deviance - self.deviance - self.change - 1e-12 * abs(self.deviance)
        return shortfall / self.end.dispersion <= (1 - SUFFICIENT) * self.gain


class Pass(NamedTuple):
    """For one output: the reweighted rows, and what they add up to."""

    design: Design
    statistics: Statistics
    tally: Tally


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
                step = self._step(step.end, found)
            elif (step := step.halved()).gain < tolerance:
                # No step in Newton's direction gains the tolerance.
                self._move_to(step.origin)
                return step, True
        if step.forgone and not self.stopping.is_trial:
            # A step that is too short to need a check still makes the variances more exact.
            for learner in self.learners:
                learner.take(learner.propose())
                learner.solve(ACCURACY)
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
        advance = partial(self._advance, shape_gain)
        changes, gains, forgone = zip(*map(advance, self.learners, found), strict=True)
        if self.family.link == "softmax":
            _centre_classes(self.learners)
        return Step(
            origin, self._point(), deviance, sum(changes) - shape_gain, sum(gains), sum(forgone)
        )

    def _advance(self, gain: float, learner: Learner, found: Pass) -> tuple[float, float, float]:
        """Solve one output's least-squares problem. Returns a `Step`'s last three figures."""
        earlier, dispersion, tally = learner.estimate, learner.dispersion[0], found.tally
        centre = learner.system.main.centre[-1]
        learner.system = System.of(self.terms, found.design, found.statistics, self.standardization)
        earlier.shared[-1] += centre - learner.system.main.centre[-1]
        penalised, spread = tally.squares + learner.penalty(earlier), self._spread(learner, earlier)
        learner.deviance, forgone = None, 0.0
        if learner.learns:
            least = learner.measure(self.stopping.of_pass([learner]))
            gain += learner.posterior_change(earlier) * self.averaged
        if self.signs or not learner.learns:
            learner.solve(ACCURACY if learner.learns else EXACT)
            least = learner.estimate.squares
        decrement = max(penalised - least[0], 0)
        gain += decrement / dispersion
        if learner.learns and decrement <= UNSETTLED * (
            tally.sums[DEVIANCE] + penalised - tally.squares
        ):
            if DOF in tally.sums:
                excess = tally.sums[DEVIANCE] - tally.squares - spread
                rounding = ROUNDING * learner.system.main.row_weight
                learner.deviance = Deviance(excess, dispersion, tally.sums[DOF], rounding)
                learner.estimate_dispersion(least)
                gain += learner.deviance.gain(learner.dispersion[0])
            gain, forgone = self._learn(learner, gain, tally.sums[DEVIANCE])
        if learner.learns:
            learner.solve(ACCURACY, is_measured=True)
        later = learner.estimate
        widening = self._spread(learner, later) - spread
        change = later.squares[0] - learner.penalty(later) - tally.squares + widening
        # A wider posterior moves every mean, which the least-squares problem cannot see.
        weight = learner.system.main.total.weight[0]
        later.shared[-1] -= tally.sums[SKEW] / weight * widening / weight / 2
        return float(change), float(gain), forgone

    def _learn(self, learner: Learner, gain: float, deviance: float) -> tuple[float, float]:
        """Add the variances' steps to a step's gain, and say what is forgone. Ends measured."""
        tolerance = self.stopping.of_pass([learner], deviance / learner.dispersion[0])
        worthwhile = max(tolerance / 2, FORCING * gain)
        learner.variances.forget_steps()
        for _ in range(MOST_ROUNDS):
            proposal = learner.propose()
            gain += proposal.realised
            if proposal.promised < worthwhile:
                break
            learner.take(proposal)
            learner.measure(tolerance)
        return gain, proposal.promised / 2

    def _spread(self, learner: Learner, estimate: Estimate) -> float:
        """What the posterior's variance adds to the least-squares problem's squares."""
        groupings = learner.system.groupings
        sums = (groupings[name][0].weight @ own for name, own in estimate.variances.items())
        return float(sum(sums)) * self.averaged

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


def _centre_classes(learners: Sequence[Learner]) -> None:
    """What all classes have in common changes no probability, so take it where it costs least."""
    for name, (_, hierarchy) in [(SHARED, (None, None)), *learners[0].system.groupings.items()]:
        columns = slice(-1) if hierarchy is None else hierarchy.random_columns
        values = [
            each.estimate.deviations[name] if name else each.estimate.shared[:-1]
            for each in learners
        ]
        precisions = np.array([1 / each.priors.variances[name][columns, None] for each in learners])
        shares = precisions / precisions.sum(axis=0)
        common = sum(share * own for share, own in zip(shares, values, strict=True))
        for own in values:
            own -= common
