"""Which groupings are nested in which, as some rows show it."""

from collections.abc import Mapping

import numpy as np

from mtl_dask.kernels.compilation import frozen
from mtl_dask.moments.parents import assign_once

#: Groupings from the innermost out, each nested in the next.
Chain = tuple[str, ...]


def find_chains(codes: Mapping[str, np.ndarray]) -> tuple[Chain, ...]:
    """From each row's codes. The first grouping is in the first chain; the chains are crossed."""
    levels = {name: int(values.max(initial=0)) + 1 for name, values in codes.items()}

    def comparable(first: str, second: str) -> bool:
        inner, outer = sorted((first, second), key=lambda name: -levels[name])
        child, parent = (frozen(codes[name], np.intp) for name in (inner, outer))
        return assign_once(child, parent, np.full(levels[inner], -1))

    task, *others = codes
    chains = [[task]]
    for name in sorted(others, key=lambda name: -levels[name]):
        fitting = (chain for chain in chains if all(comparable(name, each) for each in chain))
        if chain := next(fitting, None):
            chain.append(name)
        else:
            chains.append([name])
    return tuple(tuple(sorted(chain, key=lambda name: -levels[name])) for chain in chains)


def without_nesting(chains: tuple[Chain, ...], name: str) -> tuple[Chain, ...]:
    """Once all the rows have shown that a grouping does not contain the one before it."""
    kept = tuple(tuple(each for each in chain if each != name) for chain in chains)
    return (*kept, (name,))
