"""Choose ν and λ by cross-validation, where class weights rule out the likelihood."""

import numpy as np

from mtl_dask.selection.cross_validation import each_against_the_rest
from mtl_dask.selection.held_out import Folded
from mtl_dask.solvers.mixed.problem import Problem


def validate_penalties(
    folded: Folded, whole: Problem, nu: float | None, lam: float | None
) -> tuple[float, float]:
    """ν and λ, each as given or else the one with the least held-out error."""
    tasks = whole.n_tasks
    # What a typical task adds to the diagonal of its own system.
    unit = whole.unit * whole.observations / tasks
    nus = [nu] if nu else 4.0 ** np.arange(-2, 9) / (unit * tasks)
    if whole.structure.pooling != "partial" or lam:
        candidates = [(each, lam or 0.0) for each in nus]
    else:
        rhos = unit * 4.0 ** np.arange(5, -7, -1)
        candidates = [(each, rho * tasks * each) for each in nus for rho in rhos]
    if not (splits := each_against_the_rest(folded.targets.fold)):
        return candidates[len(candidates) // 2]
    return candidates[folded.errors(splits, np.array(candidates)).sum(axis=1).argmin()]
