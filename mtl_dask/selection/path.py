"""Cross-validate along paths of ever weaker penalties. All candidates share each pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtl_dask.selection.cross_validation import follow_paths, has_stalled
from mtl_dask.selection.training import Training
from mtl_dask.solvers.sparse.dirty import DirtyPenalty
from mtl_dask.solvers.sparse.minimise import Newton
from mtl_dask.solvers.sparse.requests import together

Candidate = tuple[float, float]

#: Held-out loss hardly moves below this relative gap.
TOLERANCE, STEPS = 3e-2, 30
#: A path ends after so many candidates in a row that cut less than this share from it.
PATIENCE, IMPROVEMENT = 2, 1e-4
#: It ends at once if held-out loss rises by this share.
OVERFIT = 0.02
#: It ends too when so little of the training loss is left that classes are plainly separable.
SATURATED = 0.005


class PathValidation(NamedTuple):
    #: (candidates, 2): the penalties that were tried, and the held-out loss of each.
    candidates: np.ndarray
    losses: np.ndarray
    best: Candidate
    #: A fold's solution for the best candidate, which is near the solution on all rows.
    point: np.ndarray


def validate_paths(
    training: Training,
    paths: Sequence[Sequence[Candidate]],
    start: Callable[[int], Newton],
    penalty: Callable[[Candidate, int], DirtyPenalty],
) -> PathValidation:
    """Follow each path in each fold, from one candidate's solution to the next."""
    folds = training.folds
    if len(folds) == 1:
        # With so many rows the held-out loss is flat around its least, and passes are dear.
        paths = [path[::2] for path in paths]
    weight = sum((training.weight() - training.weight(fold)).sum() for fold in folds)
    solvers = [[start(fold) for fold in folds] for _ in paths]
    training_losses: list[list[float]] = [[] for _ in paths]

    def held_out_losses(candidates: Mapping[int, Candidate]) -> list[float]:
        fits = [
            solver.minimise(penalty(candidate, fold), TOLERANCE, STEPS)
            for number, candidate in candidates.items()
            for solver, fold in zip(solvers[number], folds, strict=True)
        ]
        ends = together(training.oracle, fits)
        for number, end in zip(candidates, ends[:: len(folds)], strict=True):
            training_losses[number].append(end.value)
        return list(np.reshape([end.held_out for end in ends], (-1, len(folds))).sum(1) / weight)

    def has_ended(number: int, losses: list[float]) -> bool:
        left = training_losses[number]
        if training.classes is not None and left[-1] < SATURATED * left[0]:
            return True
        overfits = losses[-1] > min(losses) * (1 + OVERFIT)
        stalled = has_stalled(losses, PATIENCE, IMPROVEMENT)
        return len(losses) > PATIENCE + 1 and (overfits or stalled)

    tried, best, point = [], paths[0][0], solvers[0][0].point
    for candidate, trial in follow_paths(paths, held_out_losses, has_ended):
        tried.append((*candidate, trial.loss))
        if trial.is_best_so_far:
            best, point = candidate, solvers[trial.path][0].point
    table = np.array(tried)
    return PathValidation(table[:, :2], table[:, 2], best, point)
