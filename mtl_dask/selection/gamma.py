"""Cross-validate the one penalty of feature learning, from per-fold moments."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd

from mtl_dask.moments import Moments
from mtl_dask.selection.cross_validation import (
    Split,
    each_against_the_rest,
    follow_paths,
    has_stalled,
)
from mtl_dask.selection.held_out import held_out_moments, squared_errors
from mtl_dask.solvers.comparison.trace_norm import Minimum, in_original_units
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure

Path = Callable[[IsotropicProblem, Iterable[float], float], Iterator[list[Minimum]]]

#: Each γ, as a share of what a typical task adds to the diagonal of its own system.
SHARES = 2.0 ** np.arange(3, -25, -1)
#: Held-out error hardly moves below this relative gap.
TOLERANCE = 1e-4
#: The path ends after so many candidates in a row that cut less than this share from it.
PATIENCE, IMPROVEMENT = 3, 1e-6


def validate_gamma(moments: Moments, structure: Structure, path: Path) -> float:
    """The γ with the least held-out squared error, found from strong to weak."""
    whole = IsotropicProblem.of(moments, structure)
    gammas = SHARES * whole.unit * whole.observations / whole.n_tasks
    splits = each_against_the_rest(moments.fold)
    if not (errors := [_errors(moments, split, structure, path, gammas) for split in splits]):
        return float(gammas[SHARES == 1][0])
    trials = follow_paths(
        [gammas.tolist()],
        lambda _: [sum(map(next, errors))],
        lambda _, losses: has_stalled(losses, PATIENCE, IMPROVEMENT),
        IMPROVEMENT,
    )
    return [gamma for gamma, trial in trials if trial.is_best_so_far][-1]


def _errors(
    moments: Moments, split: Split, structure: Structure, path: Path, gammas: np.ndarray
) -> Iterator[float]:
    training, held_out = moments.of_folds(split.training), held_out_moments(split, None, moments)
    problem = IsotropicProblem.of(training, structure)
    codes = pd.Index(training.tasks).get_indexer(pd.Index(held_out.tasks))
    for solutions in path(problem, gammas, TOLERANCE):
        yield squared_errors(held_out, in_original_units(problem, solutions).of_tasks(codes)).sum()
