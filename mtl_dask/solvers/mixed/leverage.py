"""How far each row's predictor would move if the fit had not seen that row.

With h its leverage, it moves back by h/(1 − h) times the row's working residual. Those odds are the
row's weight times the variance that the other rows leave in its predictor. They are exact for
nested groupings, and each crossed chain adds its own. With drift, each level's typical variance
stands in for that of its rows.
"""

from collections.abc import Mapping

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.core.threads import slices
from mtl_dask.solvers.mixed.block_solver import BlockSolver
from mtl_dask.solvers.mixed.learner import Learner

#: Rows are taken in pieces whose levels' loadings have about so many entries.
PIECE_ENTRIES = 2**18
#: Rounding can take a leverage past one.
MOST_LEVERAGE = 1 - 1e-9


def leverage_odds(
    learner: Learner, block: Block, codes: Mapping[str, np.ndarray], weight: np.ndarray
) -> np.ndarray:
    """For training rows, given their sorted levels' codes and their working weights."""
    if any(term.drift for term in learner.terms.terms):
        return weight * sum(_typical_variance(learner, name)[codes[name]] for name in codes if name)
    odds = np.zeros(len(block))
    for hierarchy, chain in zip(learner.system.hierarchies, learner.chains, strict=True):
        levels = [np.argsort(each.labels)[codes[each.name]] for each in hierarchy.groupings]
        solver = BlockSolver(chain.factorization, chain.shared)
        rows = (dense(block.X) - hierarchy.centre[:-1])[:, hierarchy.order]
        rows = np.column_stack([rows, np.ones(len(rows))])
        size = PIECE_ENTRIES // (len(hierarchy.random_columns) * rows.shape[1])
        with_shared = hierarchy is learner.system.main
        variances = [
            solver.row_variances(rows[piece], [own[piece] for own in levels], with_shared)
            for piece in slices(len(rows), size)
        ]
        leverage = np.clip(weight * np.concatenate(variances), 0, MOST_LEVERAGE)
        odds += leverage / (1 - leverage)
    return odds


def _typical_variance(learner: Learner, group: str) -> np.ndarray:
    """For each sorted level: what its other rows leave in a typical row's predictor, over σ²."""
    levels, _ = learner.system.groupings[group]
    leverage = np.clip(learner.evidence[group].level_edf / levels.rows, 0, MOST_LEVERAGE)
    variance = learner.estimate.variances[group] / learner.dispersion[0] / (1 - leverage)
    return variance[np.argsort(levels.labels)]
