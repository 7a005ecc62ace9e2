"""What a proximal fit knows beyond its coefficients: their uncertainty and how tasks vary."""

from typing import Any

import numpy as np
from dask.utils import format_bytes

from mtl_dask.core.limits import require_memory
from mtl_dask.errors import LimitError
from mtl_dask.estimators.base import MultiTaskEstimator, class_axis_first
from mtl_dask.model import Uncertainty
from mtl_dask.model.deferred import resolved

#: By default a model keeps its uncertainty up to this size, and this many features.
UNCERTAINTY_BYTES, UNCERTAINTY_FEATURES = 80 * 2**20, 512


def why_no_uncertainty(wanted: bool | str, weighted: bool, tasks: int, features: int) -> str | None:
    """None where a model is to keep its uncertainty."""
    size = Uncertainty.projected_bytes(tasks, features)
    if weighted:
        return "class weights are not precisions, so they give no standard errors"
    if not wanted:
        return "it was fitted with uncertainty=False"
    what = f"the uncertainty of {tasks:,} task(s) × {features:,} features"
    if wanted != "auto":
        require_memory(3 * size, what.capitalize(), 'Use uncertainty="auto".')
    elif size > UNCERTAINTY_BYTES or features > UNCERTAINTY_FEATURES:
        return (
            f"{what} ({format_bytes(size)}) is past the default limits of "
            f"{format_bytes(UNCERTAINTY_BYTES)} and {UNCERTAINTY_FEATURES} features; "
            "fit with uncertainty=True to keep it"
        )
    return None


class InferentialEstimator(MultiTaskEstimator):
    def standard_errors(self, *, shared: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Those of `coef_` and `intercept_`, or of `shared_coef_` and `shared_intercept_`."""
        codes = np.array([-1]) if shared else np.arange(len(self.tasks_))
        errors = class_axis_first(self._uncertainty().standard_errors(codes))
        errors = errors[..., 0, :] if shared else errors
        return errors[..., :-1], errors[..., -1]

    @property
    def task_covariance_(self) -> np.ndarray:
        """The learned covariance of the deviations in original units, the intercept last."""
        return class_axis_first(self._learned("task_covariance")[None])[..., 0, :, :]

    @property
    def noise_variance_(self) -> np.ndarray:
        """The variance of a row of weight one, as learned beside the covariance."""
        return class_axis_first(self._learned("noise_variance")[None])[..., 0]

    @property
    def log_likelihood_(self) -> float:
        """At the learned covariance; restricted unless `likelihood="ml"`."""
        return float(self._learned("log_likelihood"))

    def _learned(self, name: str) -> Any:
        if name not in self.model_.details:
            raise AttributeError(f'{name}_ needs covariance="diagonal" or "full"')
        return self.model_.details[name]

    def _uncertainty(self) -> Uncertainty:
        if (uncertainty := resolved(self.model_.uncertainty)) is None:
            reason = self.model_.details["no_uncertainty"]
            raise LimitError(f"this model has no uncertainty: {reason}")
        return uncertainty
