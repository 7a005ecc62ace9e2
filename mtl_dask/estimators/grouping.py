"""An estimator's groups: how the rows show them to be nested, and whether they can serve."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.design import Design, group_column, head
from mtl_dask.solvers.mixed.nesting import Chain, find_chains
from mtl_dask.solvers.mixed.solution import Solution


def group_names(encoder: Encoder) -> tuple[str, ...]:
    """The task first. Rows without tasks are all of one."""
    return (encoder.schema.task or "task", *(group.name for group in encoder.groups))


def design_of(rows: Source, groups: Sequence[str], blocks: Sequence[Block] | None = None) -> Design:
    """With the nesting that some blocks of the encoded rows show, by default the first."""
    if len(groups) == 1:
        return Design(rows, groups[0], (tuple(groups),))
    blocks = head(rows) if blocks is None else blocks
    return Design(rows, groups[0], find_chains(level_codes(blocks, groups)))


def design_of_moments(counts: Moments, groups: Sequence[str]) -> Design:
    """With no rows at hand, each group must hold whole tasks."""
    task, *others = groups
    if crossed := [name for name in others if name not in counts.parents]:
        raise DataError(
            f"the group {crossed[0]!r} does not hold whole tasks, "
            "so its model needs all the rows at once and not only their moments"
        )
    codes = {name: pd.factorize(counts.parents[name])[0] for name in others}
    chains = find_chains({task: np.arange(len(counts.tasks))} | codes)
    if len(chains) > 1:
        raise DataError(
            f"the group {chains[1][0]!r} is crossed with another, so its model needs the rows"
        )
    return Design(None, task, chains)


def chains_of(model: Model) -> tuple[Chain, ...]:
    """The nesting that a fit found, the task's chain first."""
    parents = {name: model.tables[name].parent for name in group_names(model.encoder)}
    chains = []
    for innermost in [name for name in parents if name not in parents.values()]:
        chain = [innermost]
        while parents[chain[-1]]:
            chain.append(parents[chain[-1]])
        chains.append(tuple(chain))
    return tuple(sorted(chains, key=lambda chain: model.task_group not in chain))


def level_codes(blocks: Sequence[Block], groups: Sequence[str]) -> dict[str, np.ndarray]:
    def codes(name: str) -> np.ndarray:
        columns = [np.asarray(group_column(groups[0], name, block)) for block in blocks]
        return pd.factorize(np.concatenate(columns or [np.empty(0)]), use_na_sentinel=False)[0]

    return {name: codes(name) for name in groups}


def require_useful_groups(solution: Solution, named: Sequence[str], is_gaussian: bool) -> None:
    """Only a pass over all the rows can tell."""
    for name in named:
        rows = solution.rows[name]
        if is_gaussian and len(rows) > 1 and rows.max() == 1:
            raise DataError(
                f"the group {name!r} has a different label in each of the {len(rows):,} rows, "
                "so it cannot be told from the noise: drop it"
            )
    for name, own in solution.predictor.effects.items():
        if own.parent and len(own.labels) == len(solution.rows[own.parent]) > 1:
            raise DataError(
                f"{name!r} and {own.parent!r} group the rows in the same way: keep one of them"
            )
