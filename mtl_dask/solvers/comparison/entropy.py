"""Multi-task feature selection by maximum entropy discrimination (Jebara).

    maximise  Σ a − Σⱼ log(α + exp(½ Σₜ vₜⱼ²)),   vₜⱼ = Σᵢ aₜᵢ yₜᵢ xₜᵢⱼ
    over      0 ≤ a ≤ C,   Σᵢ aₜᵢ yₜᵢ = 0

That is the dual of a problem that is jointly convex in the weights and each feature's chance sⱼ
of being used, whose prior is p = 1/(1 + α):

    minimise  C Σ hinge + Σⱼ (Σₜ wₜⱼ² / 2sⱼ + KL(sⱼ ‖ p))

For fixed s it is one SVM per task on features scaled by √s, and for fixed weights each sⱼ is the
root of a monotone function. The two steps alternate until the duality gap closes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sklearn
from scipy.special import expit, rel_entr
from sklearn.svm import SVC

#: LIBSVM's tolerance. It keeps kernels in single precision, so a tighter one gains nothing.
LOOSEST, TIGHTEST = 1e-3, 1e-8


class Task(NamedTuple):
    X: np.ndarray
    #: ±1
    y: np.ndarray
    #: Each row's bound on its multiplier: C times its weight.
    cost: np.ndarray


class Selection(NamedTuple):
    slopes: np.ndarray
    intercepts: np.ndarray
    chances: np.ndarray
    objective: float
    gap: float
    iterations: int


def select_features(tasks: Sequence[Task], alpha: float, tol: float, max_iter: int) -> Selection:
    prior, log_odds = 1 / (1 + alpha), np.log(alpha) if alpha else -np.inf
    chances, precision = np.full(tasks[0].X.shape[1], prior), LOOSEST
    for iteration in range(1, max_iter + 1):
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            fits = [_svm(task, chances, precision) for task in tasks]
        support_sums, intercepts, multipliers, hinges = map(np.array, zip(*fits, strict=True))
        evidence, slopes = (support_sums**2).sum(axis=0) / 2, chances * support_sums
        divergence = rel_entr(chances, prior) + rel_entr(1 - chances, 1 - prior)
        objective = hinges.sum() + chances @ evidence + divergence.sum()
        dual = multipliers.sum() - (np.logaddexp(log_odds, evidence) + np.log(prior)).sum()
        gap = max(1 - dual / objective, 0) if multipliers.any() else 0.0
        # Whether the SVMs' own gaps are most of it.
        loose = hinges.sum() + 2 * chances @ evidence - multipliers.sum() > gap * objective / 2
        if gap <= tol or iteration == max_iter or (loose and precision <= TIGHTEST):
            break
        precision /= 30 if loose else 1
        if alpha:
            chances = _best_chances((slopes**2).sum(axis=0) / 2, log_odds)
    return Selection(slopes, intercepts, chances, float(objective), float(gap), iteration)


def _svm(task: Task, chances: np.ndarray, tol: float) -> tuple[np.ndarray, float, float, float]:
    """v, the intercept, the multipliers' sum and the weighted hinge loss."""
    X, y, cost = task
    if np.ptp(y) == 0:
        return np.zeros(X.shape[1]), y[0], 0.0, 0.0
    scaled = X * np.sqrt(chances)
    if len(X) < X.shape[1]:
        # BLAS builds a wide task's kernel many times faster than LIBSVM would.
        svm = SVC(kernel="precomputed", tol=tol).fit(scaled @ scaled.T, y, cost)
    else:
        svm = SVC(kernel="linear", tol=tol).fit(scaled, y, cost)
    signed, intercept = svm.dual_coef_[0], svm.intercept_[0]
    support_sum = signed @ X[svm.support_]
    hinge = cost @ np.maximum(1 - y * (X @ (chances * support_sum) + intercept), 0)
    return support_sum, intercept, np.abs(signed).sum(), hinge


def _best_chances(half_squares: np.ndarray, log_odds: float) -> np.ndarray:
    """Solve logit(s) + log α = half_squares / s² by bisection on the logit."""
    low = np.full(len(half_squares), -log_odds)
    high = np.maximum(low, 40)
    for _ in range(45):
        middle = (low + high) / 2
        above = (middle + log_odds) * expit(middle) ** 2 > half_squares
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return expit(high)
