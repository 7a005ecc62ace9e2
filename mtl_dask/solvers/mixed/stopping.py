"""When a fit has gone far enough: once a step gains less than a tolerance, which never grows."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtl_dask.solvers.mixed.learner import Learner

#: Of crossed coefficients, relative to their size: where variances are given, and learned.
EXACT, ACCURACY = 1e-11, 1e-5
#: Under a link, what a pass may gain for each degree of freedom, of which there are so many more.
GAIN_PER_DOF, FURTHER_DOF = 5e-4, 20.0
#: The plain mixed model is fitted for its variances, which need this share of that.
PLAIN_SHARE = 0.02


@dataclass(frozen=True)
class Stopping:
    #: Multiplies the tolerances, for a fit that only has to predict.
    looseness: float = 1.0
    #: Whether it only has to show which terms matter.
    is_trial: bool = False
    #: Where variances are given: the gain that ends the fit, as a share of the objective.
    relative: float = 1e-14
    most_passes: int = 100

    def of_round(self, learner: Learner) -> float:
        """With no link: the gain in deviance that is not worth another round of the variances."""
        system, terms = learner.system, learner.terms
        levels = sum(len(grouping.labels) for grouping, _ in system.groupings.values())
        if not terms.shrinkage:
            # Probes leave noise in the gradient.
            return self.looseness * (1e-6 if system.crossing and levels > 100 else 1e-13 * levels)
        # To predictions, only a share of the whole deviance matters.
        share = min(5e-6 * (self.looseness - 1), 3e-3)
        if not self.is_trial and any(term.drift for term in terms.terms):
            # Forecasts hang on variances that hardly change the fit to the past.
            share = 0.0
        return max(self.looseness * max(1e-4, 2e-5 * levels), share * system.main.observations)

    def of_pass(self, learners: Sequence[Learner]) -> float:
        """Under a link: the gain that is not worth another pass."""
        dof = sum(FURTHER_DOF + each.edf for each in learners)
        share = 1.0 if learners[0].terms.shrinkage else PLAIN_SHARE
        return float(share * self.looseness**0.5 * GAIN_PER_DOF * dof)

    def accuracy(self, learner: Learner) -> float:
        if not learner.variances.learned.any():
            return EXACT
        return float(min(ACCURACY * self.looseness**1.3, 3e-3))


#: For terms that were named, for the chosen ones, and while they are being chosen.
NAMED, CHOSEN, TRIAL = Stopping(), Stopping(20.0), Stopping(1000.0, is_trial=True)
