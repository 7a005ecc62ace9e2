"""The constrained optimum where some features' total slopes may have only one sign.

The constraint holds for the shared slope and for every level's total, so for new levels too. A
slope that would cross zero is pinned there, and let go once it pulls back to its own side: the
primal-dual active set method.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mtl_dask.solvers.mixed.crossed import Estimate, WarmStart
from mtl_dask.solvers.mixed.system import Factorized, Priors, System
from mtl_dask.solvers.mixed.terms import ABSENT, SHARED

#: By feature: 1 or -1.
Signs = Mapping[int, int]
MOST_ROUNDS = 60


def solve_with_signs(
    system: System, priors: Priors, signs: Signs, warm: WarmStart, tolerance: float
) -> tuple[Estimate, list[Factorized], Priors]:
    """`priors` may have the pins of an earlier solution to start from, and come back with these."""
    for _ in range(MOST_ROUNDS):
        chains = system.factorized(priors)
        estimate = system.solve(chains, warm, tolerance)
        pinned = _violations(system, priors, signs, estimate)
        if all(
            np.array_equal(pins, priors.pinned.get(name, 0 * pins)) for name, pins in pinned.items()
        ):
            break
        priors = replace(priors, pinned=pinned)
    else:
        warm.converged = False
    _remove_slack(system, signs, estimate)
    return estimate, chains, priors


def _violations(
    system: System, priors: Priors, signs: Signs, estimate: Estimate
) -> dict[str, np.ndarray]:
    """A pinned slope gives way a little, toward the side that it would rather be on."""
    if not signs:
        return {}
    hierarchy, features, wanted = system.main, list(signs), np.array(list(signs.values()))
    total, found = estimate.shared[None, features, 0], {}

    def note(name: str, varies: np.ndarray | bool) -> None:
        found[name] = np.zeros((len(total), hierarchy.n_features), bool)
        found[name][:, features] = (total * wanted < 0) & varies

    note(SHARED, True)
    for grouping in hierarchy.groupings[::-1]:
        own = np.zeros((len(grouping.labels), hierarchy.n_features + 1))
        own[:, hierarchy.random_columns] = estimate.deviations[grouping.name][..., 0]
        total = total[grouping.parent] + own[:, features]
        note(grouping.name, priors.variances[grouping.name][features] > ABSENT)
    return found


def _remove_slack(system: System, signs: Signs, estimate: Estimate) -> None:
    """Move each pinned total from just past zero to just short of it, where rounding leaves it."""
    hierarchy = system.main
    for feature, sign in signs.items():
        total = estimate.shared[feature, :1]
        total[total * sign < 0] = 0
        for position in np.flatnonzero(hierarchy.random_columns == feature):
            size = np.abs(total)
            for grouping in hierarchy.groupings[::-1]:
                own, above = (
                    estimate.deviations[grouping.name][:, position, 0],
                    total[grouping.parent],
                )
                size = size[grouping.parent] + np.abs(own)
                total = sign * np.maximum(sign * (above + own), 1e-14 * size)
                own[:] = total - above
