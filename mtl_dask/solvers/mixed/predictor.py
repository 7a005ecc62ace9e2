"""Tables of coefficients, as a function of encoded rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import select_columns
from mtl_dask.features.basis import Basis
from mtl_dask.features.periods import TIME
from mtl_dask.model.drift import Drift
from mtl_dask.model.effects import Effects
from mtl_dask.solvers.mixed.design import group_column
from mtl_dask.solvers.mixed.terms import SHARED


@dataclass(frozen=True)
class Predictor:
    task: str
    #: The shared coefficients, and each grouping's deviations from those above it.
    effects: Mapping[str, Effects]
    drifts: tuple[Drift, ...] = ()
    #: For the predictor of another fit, whose features have other columns behind them: its own.
    basis: Basis | None = None

    def __call__(self, block: Block) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Each row's predictor less its offset, its variance, and the row's levels."""
        if self.basis is not None:
            features = replace(block, X=select_columns(block.X, slice(len(self.basis.low))))
            etas, variances, _ = zip(
                *map(replace(self, basis=None), self.basis.expand(features)), strict=True
            )
            return np.concatenate(etas), np.concatenate(variances), {}
        eta, variance, codes = np.zeros((1, 1)), np.zeros((1, 1)), {}
        for name, effects in self.effects.items():
            codes[name] = effects.codes(
                group_column(self.task, name, block) if name else None, block
            )
            eta = eta + effects.scores(block.X, codes[name])
            if name:
                variance = variance + effects.variance.take(codes[name], axis=0)
        for drift in self.drifts:
            eta = eta + drift.scores(codes[drift.group], block.columns[TIME])
        return eta, variance, codes

    def shifted(self, shift: float) -> Self:
        shared = self.effects[SHARED]
        moved = shared.coefficients._replace(intercepts=shared.coefficients.intercepts + shift)
        return replace(self, effects={**self.effects, SHARED: replace(shared, coefficients=moved)})

    def with_labels(self, labels: Mapping[str, np.ndarray]) -> Self:
        """From one whose levels are codes for these."""
        named = {
            name: replace(effects, labels=labels[name][effects.labels])
            for name, effects in self.effects.items()
            if name in labels
        }
        return replace(self, effects={**self.effects, **named})

    def with_codes(self, labels: Mapping[str, np.ndarray]) -> Self:
        """For rows that have codes for these labels, which need not be its own."""
        coded, own = {}, {lattice.name for lattice in self.basis.lattices} if self.basis else set()
        drifts = list(self.drifts)
        for name in labels.keys() & self.effects.keys() - own:
            effects, count = self.effects[name], len(labels[name])
            rows = np.append(effects.codes(labels[name], Block(np.empty((count, 0)))), -1)
            coefficients, variance = effects.coefficients.of_tasks(rows), effects.variance[rows]
            coded[name] = Effects(name, np.arange(count), effects.columns, coefficients, variance)
            drifts = [each.of_levels(rows) if each.group == name else each for each in drifts]
        return replace(self, effects={**self.effects, **coded}, drifts=tuple(drifts))
