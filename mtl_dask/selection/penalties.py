"""Choose ν and λ by cross-validation, where class weights rule out the likelihood."""

import numpy as np

from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.cross_validation import each_against_the_rest, held_out_errors
from mtl_dask.selection.wide import dual_errors
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.rows import Rows
from mtl_dask.solvers.mixed.targets import ClassWeight


def validate_penalties(
    given: Statistics | Rows,
    structure: Structure,
    class_weight: ClassWeight,
    nu: float | None,
    lam: float | None,
) -> tuple[float, float]:
    """ν and λ, each as given or else the one with the least held-out error."""
    data: Moments | Rows = given if isinstance(given, Rows) else given.gathered()
    weighted = structure, class_weight
    problem = (
        data.problem(*weighted) if isinstance(data, Rows) else IsotropicProblem.of(data, *weighted)
    )
    tasks = problem.n_tasks
    # What a typical task adds to the diagonal of its own system.
    unit = problem.unit * problem.observations / tasks
    nus = [nu] if nu else 4.0 ** np.arange(-2, 9) / (unit * tasks)
    if structure.pooling != "partial" or lam:
        candidates = [(each, lam or 0.0) for each in nus]
    else:
        rhos = unit * 4.0 ** np.arange(5, -7, -1)
        candidates = [(each, rho * tasks * each) for each in nus for rho in rhos]
    if not (splits := each_against_the_rest(data)):
        return candidates[len(candidates) // 2]
    if isinstance(data, Rows):
        errors = dual_errors(data, splits, *weighted, np.array(candidates))
    else:
        errors = held_out_errors(data, splits, *weighted, np.array(candidates))
    return candidates[errors.sum(axis=1).argmin()]
