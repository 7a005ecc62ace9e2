"""What a term would gain if it were added to a fit, from the fit's residuals alone.

A candidate is a few columns z, centred within each level of a grouping. If their coefficients are
independent, the likelihood of one variance for them follows from Σ w z e and Σ w z² by level.
Each row's own contribution is left out, so that unequal noise does not pass for an effect.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.model.families import LogLinear, Working
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.solution import Solution

#: The variances that are tried, as multiples of a typical coefficient's sampling variance.
TRIED = np.array([0.015, 0.08, 0.4, 2.5, 20.0, 300.0])


class Gain(NamedTuple):
    #: The fall in deviance, and the variance that the term then adds to a row, over the noise's.
    deviance: float
    variance: float


@dataclass(frozen=True)
class Residuals:
    weight: np.ndarray
    residual: np.ndarray

    def gain(
        self, Z: np.ndarray, prior: np.ndarray | float = 1.0, codes: np.ndarray | None = None
    ) -> Gain:
        """`prior` gives the columns' relative variances, and `codes` each row's level."""
        codes = np.zeros(len(Z), np.intp) if codes is None else codes
        scores, information, own = self._by_level(Z, codes)
        return self._best(scores, information, own, prior)

    def design_effect(self, Z: np.ndarray, codes: np.ndarray) -> float:
        """By how many times levels disagree about a shared effect more than their rows would."""
        scores, information, own = self._by_level(Z, codes)
        common = scores.sum(axis=0) / np.maximum(information.sum(axis=0), 1e-200)
        return max(float(np.square(scores - information * common).sum() / (own.sum() or 1)), 1.0)

    def less_means(self, codes: np.ndarray) -> "Residuals":
        sums, totals = (np.bincount(codes, v) for v in (self.weight * self.residual, self.weight))
        return Residuals(self.weight, self.residual - sums[codes] / totals[codes])

    def gain_of_levels(self, codes: np.ndarray) -> Gain:
        """That of an intercept for each level."""
        errors = self.weight * self.residual
        scores, information, own = (np.bincount(codes, v) for v in (errors, self.weight, errors**2))
        return self._best(scores, information, own, 1.0)

    def _by_level(self, Z: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = frozen(codes, np.intp), frozen(self.weight), frozen(self.residual), frozen(Z, float)
        return _level_sums(*rows, int(codes.max()) + 1)

    def _best(
        self,
        scores: np.ndarray,
        information: np.ndarray,
        own: np.ndarray,
        prior: np.ndarray | float,
    ) -> Gain:
        used = information > 1e-9 * information.max(initial=0) + 1e-200
        if not used.any() or not own.any():
            return Gain(0.0, 0.0)
        squares = (scores**2 - own) * (information.sum() / own.sum()) + information
        squares, information = (squares * prior)[used], (information * prior)[used]
        variances = TRIED * information.sum() / (information @ information)
        inflation = 1 + np.outer(variances, information)
        gains = variances * (squares / inflation).sum(axis=1) - np.log(inflation).sum(axis=1)
        best = gains.argmax()
        return Gain(
            float(gains[best]), float(variances[best] * information.sum() / self.weight.sum())
        )


def working_residuals(solution: Solution, design: Design) -> Residuals:
    """Of coded rows in memory."""
    predictor, weights, residuals = solution.predictor.with_codes(design.labels), [], []
    # Of several classes, the commonest stands for all.
    output = 0 if design.typical_target is None else int(design.typical_target.argmax())
    for block in design.rows.blocks():
        eta, variance, codes = predictor(block)
        eta = eta if block.offset is None else eta + block.offset[:, None]
        working = solution.family.working(block.y, eta, variance * solution.averaged)
        if isinstance(solution.family, LogLinear):
            # The observed curvature follows the target, and so would weigh noise as evidence.
            mean = solution.family.mean(eta, variance * solution.averaged)
            working = Working(solution.family.curvature(mean), block.y / mean - 1, working.deviance)
        weight = block.weights * working.weight[:, output]
        if solution.precision is not None:
            weight *= solution.precision[codes[solution.noise_group]]
        weights.append(np.maximum(weight, 1e-200))
        residuals.append(working.residual[:, output])
    return Residuals(np.concatenate(weights), np.concatenate(residuals))


def cosines(x: np.ndarray, count: int) -> np.ndarray:
    """Of x's rank: the leading shapes of a curve whose steps between quantiles are independent."""
    edges = np.unique(
        np.quantile(x[:: max(1, len(x) // 8000)], np.linspace(0, 1, 33)[1:], method="lower")
    )
    bins = np.searchsorted(edges[:-1], x)
    shares = np.bincount(bins, minlength=len(edges)) / len(x)
    rank = shares.cumsum() - shares / 2
    return np.cos(np.pi * np.outer(rank, np.arange(1, min(count, len(edges) - 1) + 1))).take(
        bins, axis=0
    )


def cosine_prior(count: int) -> np.ndarray:
    return 1 / np.arange(1.0, count + 1) ** 2


@kernel
def _level_sums(
    codes: np.ndarray, weight: np.ndarray, residual: np.ndarray, Z: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By level and column: Σ w z e, Σ w z², and what the first one's square would be by chance."""
    total, count, mean_residual = np.zeros(levels), np.zeros(levels), np.zeros(levels)
    mean = np.zeros((levels, Z.shape[1]))
    for row, level in enumerate(codes):
        total[level] += weight[row]
        count[level] += 1
        mean_residual[level] += weight[row] * residual[row]
        for j in range(Z.shape[1]):
            mean[level, j] += weight[row] * Z[row, j]
    scores, information, own = np.zeros_like(mean), np.zeros_like(mean), np.zeros_like(mean)
    for row, level in enumerate(codes):
        if count[level] > 1:
            inverse = 1 / total[level]
            error = weight[row] * (residual[row] - mean_residual[level] * inverse)
            square = error**2 * count[level] / (count[level] - 1)
            for j in range(Z.shape[1]):
                z = Z[row, j] - mean[level, j] * inverse
                scores[level, j] += error * z
                information[level, j] += weight[row] * z * z
                own[level, j] += square * z * z
    return scores, information, own
