"""When a fit has gone far enough: once a step gains less than a tolerance, which never grows."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.terms import Terms

#: Of crossed coefficients, relative to their size: where variances are given, and learned.
EXACT, ACCURACY = 1e-11, 1e-5
#: The same under a link: in the first step, and in later ones.
FIRST_ACCURACY, STEP_ACCURACY = 1e-2, 1e-3
#: Under a link, what a pass may gain for each degree of freedom, of which there are so many more.
GAIN_PER_DOF, FURTHER_DOF = 5e-4, 20.0
#: The plain mixed model is fitted for its variances, which need this share of that.
PLAIN_SHARE = 0.02
#: The most of the deviance that a step may leave.
MOST_SHARE = 3e-3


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
        least = self.looseness * max(1e-4, 2e-5 * levels)
        return max(least, self._share(terms) * system.main.observations)

    def of_pass(self, learners: Sequence[Learner], deviance: float = 0.0) -> float:
        """Under a link: the gain that is not worth another pass, given any deviance over φ."""
        terms = learners[0].terms
        least = self.looseness**0.5 * GAIN_PER_DOF * sum(FURTHER_DOF + e.edf for e in learners)
        if not terms.shrinkage:
            return float(PLAIN_SHARE * least)
        # A pass costs more than a round.
        return float(max(least, min(3 * self._share(terms), MOST_SHARE) * deviance))

    def _share(self, terms: Terms) -> float:
        """To predictions, only a share of the whole deviance matters."""
        if not self.is_trial and any(term.drift for term in terms.terms):
            # Forecasts hang on variances that hardly change the fit to the past.
            return 0.0
        return min(5e-6 * (self.looseness - 1), MOST_SHARE)

    def accuracy(self, learner: Learner) -> float:
        if not learner.variances.learned.any():
            return EXACT
        return float(min(ACCURACY * self.looseness**1.3, 3e-3))


#: For terms that were named, for the chosen ones, and while they are being chosen.
NAMED, CHOSEN, TRIAL = Stopping(), Stopping(20.0), Stopping(1000.0, is_trial=True)
