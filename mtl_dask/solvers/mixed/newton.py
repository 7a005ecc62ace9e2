"""One step of a fit under a link, on the least-squares problem that a pass has posed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mtl_dask.model.families import Family, NegativeBinomial
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.crossed import Estimate
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.dispersion import Deviance
from mtl_dask.solvers.mixed.learner import MOST_ROUNDS, Learner
from mtl_dask.solvers.mixed.reweighting import DEVIANCE, DOF, SKEW, Tally
from mtl_dask.solvers.mixed.stopping import EXACT, STEP_ACCURACY, Stopping
from mtl_dask.solvers.mixed.system import System
from mtl_dask.solvers.mixed.terms import SHARED

#: A step stands if it brings this share of the gain that was expected of it.
SUFFICIENT = 0.25
#: Where a round of the variances goes through the rows, as a pass does, it must gain this share of
#: the step so far.
FORCING = 0.5
#: While the coefficients' step would remove this share of the penalised deviance, the rows say
#: nothing of the variances or the dispersion yet.
UNSETTLED = 0.25
#: By which the variances' reach grows after a step that did not turn back.
REACH_GROWTH = 1.2
#: The least dispersion, as a share of a row's working weight: a relative error of 1e-5.
ROUNDING = 1e-10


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

    @property
    def logs(self) -> np.ndarray:
        """Of the factors by which it multiplies the variances."""
        return np.log(np.concatenate(self.end.variances) / np.concatenate(self.origin.variances))

    def next_reach(self, last: Self, reach: float) -> float:
        """Half as far where it takes the variances most of the way back, or else a bit further."""
        if self.logs @ last.logs < -last.logs @ last.logs / 2:
            return float(np.abs([self.logs, last.logs]).max() / 2)
        return reach * REACH_GROWTH

    def stands(self, deviance: float) -> bool:
        """Given the deviance at its end."""
        shortfall = deviance - self.deviance - self.change - 1e-12 * abs(self.deviance)
        return shortfall / self.end.dispersion <= (1 - SUFFICIENT) * self.gain


class Pass(NamedTuple):
    """For one output: the reweighted rows, and what they add up to."""

    design: Design
    statistics: Statistics
    tally: Tally


class Progress(NamedTuple):
    """One output's part in the last three figures of a `Step`."""

    change: float
    gain: float
    forgone: float


@dataclass
class Newton:
    """Moves one learner to the optimum of its new system."""

    learner: Learner
    tally: Tally
    stopping: Stopping
    #: Whether the deviance is averaged over the posterior.
    averaged: bool
    #: What the step has gained so far.
    gain: float

    def advance(self, system: System) -> Progress:
        learner, earlier = self.learner, self.learner.estimate
        earlier.shared[-1] += learner.system.main.centre[-1] - system.main.centre[-1]
        learner.system, learner.deviance = system, None
        forgone = 0.0
        if learner.learns:
            forgone = self._learn(earlier)
            learner.solve(STEP_ACCURACY, is_measured=True)
        else:
            learner.solve(EXACT)
            self.gain += self._decrement(earlier, learner.estimate.squares) / learner.dispersion[0]
        later = learner.estimate
        widening = self._spread(later) - self._spread(earlier)
        change = later.squares[0] - learner.penalty(later) - self.tally.squares + widening
        # A wider posterior moves every mean, which the least-squares problem cannot see.
        weight = system.main.total.weight[0]
        later.shared[-1] -= self.tally.sums[SKEW] / weight * widening / weight / 2
        return Progress(float(change), float(self.gain), forgone)

    def _learn(self, earlier: Estimate) -> float:
        """Returns the gain that is forgone. The last priors have been measured."""
        learner, deviance = self.learner, self.tally.sums[DEVIANCE]
        squares = learner.measure(self.stopping.of_pass([learner]))
        if learner.signs:
            learner.solve(STEP_ACCURACY)
            squares = learner.estimate.squares
        decrement, dispersion = self._decrement(earlier, squares), learner.dispersion[0]
        self.gain += decrement / dispersion
        if self.averaged:
            self.gain += learner.posterior_change(earlier)
        is_unsettled = decrement > UNSETTLED * (deviance + learner.penalty(earlier))
        if is_unsettled and self.gain > self._tolerance():
            return 0.0
        if DOF in self.tally.sums:
            excess = deviance - self.tally.squares - self._spread(earlier)
            rounding = ROUNDING * learner.system.main.row_weight
            learner.deviance = Deviance(excess, dispersion, self.tally.sums[DOF], rounding)
            learner.estimate_dispersion(squares)
            self.gain += learner.deviance.gain(learner.dispersion[0])
        return self._learn_variances()

    def _learn_variances(self) -> float:
        learner, tolerance = self.learner, self._tolerance()
        is_dear = bool(learner.system.crossing or learner.system.series)
        worthwhile = max(tolerance / 2, FORCING * self.gain * is_dear)
        learner.variances.forget_steps()
        for _ in range(MOST_ROUNDS):
            proposal = learner.propose()
            self.gain += proposal.realised
            if proposal.promised < worthwhile:
                break
            learner.take(proposal)
            learner.measure(tolerance)
        return proposal.promised / 2

    def _tolerance(self) -> float:
        deviance = self.tally.sums[DEVIANCE] / self.learner.dispersion[0]
        return self.stopping.of_pass([self.learner], deviance)

    def _decrement(self, earlier: Estimate, least_squares: np.ndarray) -> float:
        return max(self.tally.squares + self.learner.penalty(earlier) - least_squares[0], 0.0)

    def _spread(self, estimate: Estimate) -> float:
        """What the posterior's variance adds to the least-squares problem's squares."""
        if not self.averaged:
            return 0.0
        groupings = self.learner.system.groupings
        return sum(groupings[name][0].weight @ own for name, own in estimate.variances.items())


def centre_classes(learners: Sequence[Learner]) -> None:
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
