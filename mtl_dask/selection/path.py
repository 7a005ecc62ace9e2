"""Cross-validate along paths of ever weaker penalties. All candidates share each pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mtl_dask.selection.training import Training
from mtl_dask.solvers.sparse.minimise import Newton, Penalty
from mtl_dask.solvers.sparse.questions import together

Candidate = tuple[float, float]

#: Held-out loss hardly moves below this relative gap.
TOLERANCE, STEPS = 3e-2, 30
#: A path ends after so many candidates in a row that gain less than this share.
PATIENCE, GAIN = 2, 1e-4
#: It ends at once if held-out loss rises by this share.
OVERFIT = 0.02
#: It ends too when so little of the training loss is left that classes are plainly separable.
SATURATED = 0.005


class Validation(NamedTuple):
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
    penalty: Callable[[Candidate, int], Penalty],
) -> Validation:
    """Follow each path in each fold, from one candidate's solution to the next."""
    folds, tried = training.folds, []
    if len(folds) == 1:
        # With so many rows the held-out loss is flat around its least, and passes are dear.
        paths = [path[::2] for path in paths]
    weight = sum((training.weight() - training.weight(fold)).sum() for fold in folds)
    solvers = {number: [start(fold) for fold in folds] for number in range(len(paths))}
    history: list[list[float]] = [[] for _ in paths]
    first_left: dict[int, float] = {}
    best = np.inf, paths[0][0], solvers[0][0].point
    while solvers:
        candidates = {number: paths[number][len(history[number])] for number in solvers}
        ends = together(
            training.oracle,
            [
                solver.minimise(penalty(candidates[number], fold), TOLERANCE, STEPS)
                for number, group in solvers.items()
                for solver, fold in zip(group, folds, strict=True)
            ],
        )
        losses = np.reshape([end.held_out for end in ends], (-1, len(folds))).sum(axis=1) / weight
        remaining = [end.value for end in ends[:: len(folds)]]
        for (number, candidate), loss, left in zip(
            candidates.items(), losses, remaining, strict=True
        ):
            first_left.setdefault(number, left)
            tried.append((*candidate, loss))
            history[number].append(loss)
            # The margin leaves a tie to the stronger penalty, whatever the rounding.
            if loss < best[0] * (1 - 1e-9):
                best = loss, candidate, solvers[number][0].point
            fitted = training.classes is not None and left < SATURATED * first_left[number]
            if fitted or len(history[number]) == len(paths[number]) or _spent(history[number]):
                del solvers[number]
    table = np.array(tried)
    return Validation(table[:, :2], table[:, 2], best[1], best[2])


def _spent(losses: list[float]) -> bool:
    if len(losses) <= PATIENCE + 1:
        return False
    stalled = min(losses[-PATIENCE:]) >= min(losses[:-PATIENCE]) * (1 - GAIN)
    return stalled or losses[-1] > min(losses) * (1 + OVERFIT)
