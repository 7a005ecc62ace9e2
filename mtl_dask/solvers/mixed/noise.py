"""A noise variance for each task, shrunk toward a common one as far as chance explains the rest.

It sets the width of the task's intervals, and leaves the fit alone.
"""

import numpy as np

#: Standard errors by which tasks must differ, and one task stand out, before it is believed.
SIGNIFICANT, OUTLYING = 3.0, 7.0
#: Of the search for the prior's scale, which approaches it from above.
SCALE_STEPS = 4
#: A task with no more degrees of freedom than these says nothing of its noise.
LEAST_DOF = 0.5


def noise_multiples(
    errors: np.ndarray, dof: np.ndarray, precision: np.ndarray | None
) -> np.ndarray | None:
    """Each task's variance over the one that a fit finds, given its factors on their weights."""
    if (variances := posterior_variances(errors, dof)) is None:
        return None
    weighted = errors.clip(min=0) * (1 if precision is None else precision)
    return variances * dof[dof > LEAST_DOF].sum() / weighted[dof > LEAST_DOF].sum()


def posterior_variances(squares: np.ndarray, dof: np.ndarray) -> np.ndarray | None:
    """Under a scaled inverse χ² prior that is fitted to them all. None if they are all the same.

    The cube root of a mean square is close to Gaussian (Wilson and Hilferty), even if it is zero.
    """
    squares, dof = np.maximum(squares, 0) * (dof > LEAST_DOF), dof * (dof > LEAST_DOF)
    if np.count_nonzero(squares) < 2:
        return None
    bias = 2 / (9 * np.maximum(dof, 1))
    root = np.cbrt(squares / np.maximum(dof, LEAST_DOF)) / (1 - bias)
    sampling = bias / (1 - bias) ** 2
    # Wild tasks are left out of the prior, which would otherwise stop shrinking the others.
    usual = (dof > 0) & (root <= 3 * np.quantile(root[root > 0], 0.75, method="lower"))
    weight = usual / (sampling + 0.02)
    weight /= weight.sum()
    typical = weight @ root
    excess = weight @ ((root / typical - 1) ** 2 - sampling)
    excess = max(excess - SIGNIFICANT * np.sqrt(2 * weight**2 @ sampling**2), 0)
    least = (root / typical / (1 + OUTLYING * np.sqrt(sampling))) ** 3
    if not excess and least.max() <= 1:
        return None
    inverse_prior_dof, scale = 4.5 * excess, typical**3
    for _ in range(SCALE_STEPS):
        variances = (scale + inverse_prior_dof * squares) / (1 + inverse_prior_dof * dof)
        scale = 1 / np.average(1 / variances, weights=weight * (squares > 0))
    # Those are harmonic means. A mean is larger, by as much as Student's t is wider.
    variances *= 1 + 2 * inverse_prior_dof / (1 + inverse_prior_dof * dof)
    # A task with no errors to go by is like any other.
    variances[dof == 0] = np.average(variances, weights=weight)
    # Past its confidence limit, a task's variance soon becomes its own mean square.
    own = np.minimum(typical**3 * least**2, root**3) * (least > 1)
    return np.maximum(variances, own)


def shared_gap(gaps: np.ndarray) -> float:
    """What all rows should make up of the gaps between the tasks' totals and their predictions.

    Shrinkage and weights discount large amounts, so gaps can lean one way. Their sum counts as far
    as it exceeds its standard error, which leaves out what is one task's doing, or chance.
    """
    total = gaps.sum()
    return float(total - gaps @ gaps / total) if total**2 > gaps @ gaps else 0.0
