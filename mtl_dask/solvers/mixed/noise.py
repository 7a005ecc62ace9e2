"""A noise variance for each task, shrunk toward a common one as far as chance explains the rest.

Noisy tasks often have larger effects too, as busy stores do. So a task's prior variances are its
noise variance to some power, which is learned: at 0 a noisy task is shrunk more, at 1 no more than
any other. Either way it counts for less in what the tasks share.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

#: So that tasks whose target never varies cannot outweigh the rest.
MOST_PRECISION = 4.0
#: Standard errors by which tasks must differ, and one task stand out, before it is believed.
SIGNIFICANT, OUTLYING = 3.0, 7.0


@dataclass(frozen=True)
class TaskNoise:
    #: Each task's, as a multiple of a typical one's. None while they are all the same.
    variances: np.ndarray | None = None
    power: float = 1.0

    @property
    def precision(self) -> np.ndarray | None:
        """The factor on each task's weights."""
        return None if self.variances is None else np.minimum(1 / self.variances, MOST_PRECISION)

    @property
    def spread(self) -> np.ndarray | None:
        """The factor on each task's prior variances."""
        return None if (precision := self.precision) is None else precision**-self.power

    def with_errors(self, squares: np.ndarray, residual_dof: np.ndarray) -> Self:
        return replace(self, variances=relative_variances(squares, residual_dof))

    def with_effects(self, squares: np.ndarray, edf: np.ndarray) -> tuple[Self, float]:
        """One scoring step for the power, from each task's u²/σ²τ and edf; and its gain."""
        if (precision := self.precision) is None:
            return self, 0.0
        # The variances themselves take up what the tasks have in common.
        logs = np.average(np.log(precision), weights=edf + 1e-300) - np.log(precision)
        slope, information = logs @ (squares - edf), logs**2 @ np.maximum(squares, edf) + 4.0
        power = float(np.clip(self.power + np.clip(slope / information, -0.5, 0.5), 0, 1))
        return replace(self, power=power), float(slope * (power - self.power))

    def distance(self, other: "TaskNoise") -> float:
        """The root mean square change in the log of the weights."""
        ours, theirs = (1.0 if each is None else each for each in (self.precision, other.precision))
        return float(np.sqrt(np.mean(np.log(ours / theirs) ** 2)))


def relative_variances(squares: np.ndarray, dof: np.ndarray) -> np.ndarray | None:
    """Posterior variances under a scaled inverse χ² prior that is fitted to them all.

    The cube root of a mean square is close to Gaussian (Wilson and Hilferty), even if it is zero.
    """
    squares, dof = np.maximum(squares, 0) * (dof > 0.5), dof * (dof > 0.5)
    if np.count_nonzero(squares) < 2:
        return None
    bias = 2 / (9 * np.maximum(dof, 1))
    root = np.cbrt(squares / np.maximum(dof, 0.5)) / (1 - bias)
    sampling = bias / (1 - bias) ** 2
    # Wild tasks are left out of the prior, which would otherwise stop shrinking the others.
    usual = (dof > 0) & (root <= 3 * np.quantile(root[root > 0], 0.75, method="lower"))
    weight = usual / (sampling + 0.02)
    weight /= weight.sum()
    typical = weight @ root
    excess = weight @ ((root / typical - 1) ** 2 - sampling)
    excess = max(excess - SIGNIFICANT * np.sqrt(2 * weight**2 @ sampling**2), 0)
    inverse_prior_dof = 4.5 * excess
    variances = (1 + inverse_prior_dof * squares / typical**3) / (1 + inverse_prior_dof * dof)
    least = (root / typical / (1 + OUTLYING * np.sqrt(sampling))) ** 3
    if not excess and least.max() <= 1:
        return None
    # Past its confidence limit, a task's variance soon becomes its own mean square.
    return np.maximum(variances, np.minimum(least**2, (root / typical) ** 3) * (least > 1))
