"""What a fit found beside its coefficients. Each estimator gives the entries that apply to it."""

from typing import TypedDict, cast

import numpy as np


class Validation(TypedDict):
    #: (candidates, penalties), and each candidate's held-out loss.
    penalties: np.ndarray
    loss: np.ndarray


class Details(TypedDict, total=False):
    #: The columns of X, which may be more than the model uses, and the rows of each task.
    n_features_in: int
    feature_names_in: list[str] | None
    task_rows: np.ndarray

    #: The penalties, as given or chosen. λ is None unless pooling is partial.
    nu: float
    lam: float | None
    lambda_b: float
    lambda_s: float
    gamma: float
    validation: Validation

    #: How the solver ended. Rounds update variances, and passes read the rows.
    converged: bool
    gap: float
    objective: float
    iterations: int
    rounds: int
    passes: int

    #: Where variances were learned, for each output.
    task_covariance: np.ndarray
    noise_variance: np.ndarray
    log_likelihood: float
    #: The simpler forms that the fit stepped down to, since they were clearly better.
    stepped_down: list[str]
    #: Why the model has no standard errors.
    no_uncertainty: str

    #: A dirty model's two parts, GMTL-FEAT's group of each task, MED's chance of each feature.
    block_coef: np.ndarray
    sparse_coef: np.ndarray
    groups: np.ndarray
    chances: np.ndarray


def penalties(details: Details) -> dict[str, float]:
    """Those that play a part, by their parameters' names."""
    found = {name: details.get(name) for name in ("nu", "lam", "lambda_b", "lambda_s", "gamma")}
    return {name: cast(float, value) for name, value in found.items() if value is not None}
