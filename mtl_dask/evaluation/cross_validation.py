"""Cross-validate penalties from per-fold moments: held-out error is a quadratic form."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mtl_dask.model import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.solvers.problem import Structure
from mtl_dask.solvers.proximal import BATCH_ENTRIES
from mtl_dask.solvers.targets import ClassWeight, moment_problem, with_targets
from mtl_dask.threads import slices

FOLDS = 5


def squared_errors(
    moments: Moments, codes: np.ndarray, models: Sequence[Coefficients]
) -> np.ndarray:
    """Each model's weighted squared error, where cell i is scored as task codes[i]."""
    errors = np.zeros(len(models))
    for batch in slices(len(codes), BATCH_ENTRIES // moments.cells.width**2):
        cells = moments.cells[batch]
        slopes = np.concatenate([model.slopes[codes[batch]] for model in models], axis=1)
        intercepts = np.concatenate([model.intercepts[codes[batch]] for model in models], axis=1)
        targets = np.tile(np.eye(moments.n_targets), (len(cells), len(models), 1))
        residual = np.concatenate([-slopes, targets], axis=2)
        bias = np.einsum("cj,ckj->ck", cells.mean, residual) + (
            residual @ moments.origin - intercepts
        )
        squares = np.einsum("ckj,ckj->k", residual @ cells.matrices(), residual)
        errors += (squares + cells.weight @ bias**2).reshape(len(models), -1).sum(axis=1)
    return errors


def fold_errors(
    moments: Moments,
    structure: Structure,
    class_weight: ClassWeight,
    candidates: Sequence[tuple[float, float]],
) -> np.ndarray:
    """(candidates, folds): each (ν, λ)'s squared error on each fold when fitted on the others."""
    folds = np.unique(moments.fold)
    weighted = with_targets(moments, class_weight).collapsed(folds=False)
    errors = np.zeros((len(candidates), len(folds)))
    for column, fold in enumerate(folds):
        training, held_out = (
            moments.select(moments.fold != fold),
            weighted.select(weighted.fold == fold),
        )
        problem = moment_problem(training, structure, class_weight)
        code = np.full(len(moments.tasks), -1)
        code[np.unique(training.task)] = np.arange(problem.n_tasks)
        by_rho = defaultdict(list)
        for row, (nu, lam) in enumerate(candidates):
            by_rho[float(f"{structure.rho(nu, lam, problem.n_tasks):.14g}")].append(row)
        for rho, rows in by_rho.items():
            models = problem.solve(rho, [candidates[row][0] for row in rows])
            errors[rows, column] = squared_errors(held_out, code[held_out.task], models)
    return errors


def validate_penalties(
    moments: Moments,
    structure: Structure,
    class_weight: ClassWeight,
    nu: float | None,
    lam: float | None,
) -> tuple[float, float]:
    """ν and λ, each as given or else the one with the least held-out error."""
    problem = moment_problem(moments, structure, class_weight)
    tasks = problem.n_tasks
    # What a typical task adds to the diagonal of its own system.
    unit = problem.unit * problem.observations / tasks
    nus = [nu] if nu else 4.0 ** np.arange(-2, 9) / (unit * tasks)
    if structure.pooling != "partial" or lam:
        candidates = [(each, lam or 0.0) for each in nus]
    else:
        rhos = unit * 4.0 ** np.arange(5, -7, -1)
        candidates = [(each, rho * tasks * each) for each in nus for rho in rhos]
    if len(np.unique(moments.fold)) < 2:
        return candidates[len(candidates) // 2]
    return candidates[
        fold_errors(moments, structure, class_weight, candidates).sum(axis=1).argmin()
    ]
