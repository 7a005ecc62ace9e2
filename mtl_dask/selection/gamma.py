"""Cross-validate the one penalty of feature learning, from per-fold moments."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from mtl_dask.moments import Moments
from mtl_dask.selection.cross_validation import (
    codes_in_fit,
    each_against_the_rest,
    recoded,
    squared_errors,
)
from mtl_dask.solvers.comparison.trace_norm import Minimum, in_original_units
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure
from mtl_dask.solvers.mixed.targets import with_targets

Path = Callable[[IsotropicProblem, Iterable[float], float], Iterator[list[Minimum]]]

#: Each γ, as a share of what a typical task adds to the diagonal of its own system.
SHARES = 2.0 ** np.arange(3, -25, -1)
#: Held-out error hardly moves below this relative gap.
TOLERANCE = 1e-4
#: The path ends after so many candidates in a row that are no better.
PATIENCE = 3


def validate_gamma(moments: Moments, structure: Structure, path: Path) -> float:
    """The γ with the least held-out squared error, found from strong to weak."""
    whole = IsotropicProblem.of(moments, structure)
    gammas = SHARES * whole.unit * whole.observations / whole.n_tasks
    scorers = [
        _held_out_errors(moments, split.held_out, structure, path, gammas)
        for split in each_against_the_rest(moments)
    ]
    if not scorers:
        return float(gammas[SHARES == 1][0])
    best, least = 0, np.inf
    for number, errors in enumerate(zip(*scorers, strict=True)):
        # The margin leaves a tie to the stronger penalty, whatever the rounding.
        if sum(errors) < least * (1 - 1e-6):
            best, least = number, sum(errors)
        elif number >= best + PATIENCE:
            break
    return float(gammas[best])


def _held_out_errors(
    moments: Moments, fold: int, structure: Structure, path: Path, gammas: np.ndarray
) -> Iterator[float]:
    training = moments.select(moments.fold != fold)
    held_out = with_targets(moments.select(moments.fold == fold)).collapsed()
    problem = IsotropicProblem.of(training, structure)
    codes = codes_in_fit(training.task, len(moments.tasks))
    for solutions in path(problem, gammas, TOLERANCE):
        fitted = in_original_units(problem, solutions)
        of_tasks = recoded(fitted.of_tasks, codes)
        yield squared_errors(held_out, of_tasks, np.arange(len(held_out.cells))).sum()
