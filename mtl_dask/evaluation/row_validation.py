"""Cross-validate penalties in the dual form, on the folds and candidates that moments would use."""

import numpy as np

from mtl_dask.evaluation.cross_validation import penalty_candidates
from mtl_dask.model.linear import row_scores
from mtl_dask.solvers.problem import Structure
from mtl_dask.solvers.rows import Rows
from mtl_dask.solvers.targets import ClassWeight
from mtl_dask.threads import thread_map


def validate_on_rows(
    rows: Rows, structure: Structure, class_weight: ClassWeight, nu: float | None, lam: float | None
) -> tuple[float, float]:
    """ν and λ, each as given or else the one with the least held-out error."""
    whole = rows.problem(structure, class_weight)
    candidates = penalty_candidates(whole, whole.observations, nu, lam)

    def errors(fold: int) -> list[float]:
        held_out, training = rows.fold == fold, rows.take(rows.fold != fold)
        problem = training.problem(structure, class_weight)
        code = np.full(whole.n_tasks, -1)
        code[np.unique(training.task)] = np.arange(problem.n_tasks)
        X, codes = rows.X[held_out], code[rows.task[held_out]]
        rhos = [structure.rho(*pair, problem.n_tasks) for pair in candidates]
        fits = (problem.solve(rho, pair[:1])[0] for rho, pair in zip(rhos, candidates, strict=True))
        scores = (row_scores(X, codes, fit) for fit in fits)
        weight, targets = whole.weight[held_out], rows.targets[held_out]
        return [(weight @ (each - targets) ** 2).sum() for each in scores]

    folds = np.unique(rows.fold).tolist()
    if len(folds) < 2:
        return candidates[len(candidates) // 2]
    return candidates[np.sum(thread_map(errors, folds), axis=0).argmin()]
