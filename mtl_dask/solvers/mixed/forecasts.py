"""What forecasts add to the latest levels.

Under a random walk, what follows a filtered level has nothing to do with how far that level stands
from the mean so far. Real levels often come part of the way back. So the errors of forecasts from
every period of the history are regressed on that distance, with the slope a (1 − ρʰ) at horizon h.

Under a log link, transient effects that are yet to come raise the mean as those of the past did.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.kernels.compilation import frozen
from mtl_dask.model.drift import Drift
from mtl_dask.model.families import Family
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.kalman import filter_columns, gains_of
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.solution import Solution

#: In periods. Each forecast holds from one of these to the next.
HORIZONS = np.array([1.0, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
#: The candidates for a and ρ.
SHARES, PERSISTENCES = np.linspace(0, 1, 21), np.array([0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98])
#: What keeping the distance may gain by chance, in deviance. It is kept as far as it gains more.
CHANCE = 4.0


def with_forecasts(solution: Solution, design: Design) -> Solution:
    """One pass, for the walks whose variances were learned."""
    terms = [term for term in solution.terms if term.drift]
    places = [k for k, term in enumerate(terms) if term.drift == "walk" and term.is_learned]
    if not places:
        return solution
    predictor = solution.predictor.with_codes(design.labels)
    about = solution.family, solution.averaged, solution.noise_group, solution.precision
    add_up = partial(_residual_sums, predictor, places, *about)
    tables = scan(design.rows, add_up, _added, "Reading periods")
    drifts = list(solution.predictor.drifts)
    for place, (weight, sums) in zip(places, tables, strict=True):
        walk, own = drifts[place], [each for each in drifts if each.group == drifts[place].group]
        shares = [
            _shares(own, output, weight[..., output] / dispersion, sums[..., output] / dispersion)
            for output, dispersion in enumerate(solution.dispersion)
        ]
        drifts[place] = _reverting(walk, np.column_stack(shares))
        if len(own) > 1 and solution.family.link == "log":
            drifts[place + 1] = _smeared(own[1], weight > 0)
    predictor = replace(solution.predictor, drifts=tuple(drifts))
    return replace(solution, predictor=predictor, passes=solution.passes + 1)


def horizon_starts(periods: Periods) -> np.ndarray:
    """The time from which each horizon but the first holds."""
    return periods.bounds[-2] + (HORIZONS[1:] - 0.5) * periods.length


def _residual_sums(
    predictor: Predictor,
    places: Sequence[int],
    family: Family,
    averaged: bool,
    noise_group: str,
    precision: np.ndarray | None,
    blocks: Iterator[Block],
) -> list[np.ndarray]:
    """For each walk, (2, levels, periods, outputs): the working weights, and weighted residuals."""
    walks = [predictor.drifts[place] for place in places]
    tables = [np.zeros((2, *walk.values.shape)) for walk in walks]
    for block in filter(len, map(Block.counted, blocks)):
        eta, variance, codes = predictor(block)
        eta = eta if block.offset is None else eta + block.offset[:, None]
        working = family.working(block.y, eta, variance * averaged)
        weights = block.weights * (1 if precision is None else precision[codes[noise_group]])
        weights = working.weight * weights[:, None]
        for walk, (total, sums) in zip(walks, tables, strict=True):
            cells = codes[walk.group], walk.periods.training_codes(block.columns[TIME])
            np.add.at(total, cells, weights)
            np.add.at(sums, cells, weights * working.residual)
    return tables


def _added(runs: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.sum(tables, axis=0) for tables in zip(*runs, strict=True)]


def _shares(
    drifts: Sequence[Drift], output: int, weight: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """At each horizon. The drifts are a grouping's walk, and any transient effects."""
    (walk, *transients), (level, period) = drifts, np.nonzero(weight)
    ages, sizes = walk.periods.ages[period], walk.periods.sizes[period]
    observed = sums[level, period] / weight[level, period]
    observed += sum(each.values[level, period, output] for each in drifts)
    noise = 1 / weight[level, period] + sum(t.variance[level, output] / sizes for t in transients)
    speed = walk.step_variance[level, output]
    bounds = frozen(np.append(np.unique(level, return_index=True)[1], len(level)))
    steps = speed * np.abs(np.diff(ages, append=0))
    (gain, whitening), *_ = gains_of(bounds, frozen(noise), frozen(steps))
    innovations, state = np.empty((len(level), 1)), np.zeros((len(bounds) - 1, 1))
    filter_columns(
        bounds, frozen(gain), frozen(whitening), frozen(observed[:, None]), innovations, state
    )
    filtered = observed - noise * whitening * innovations[:, 0]

    trust = 1 / (noise + speed * sizes)
    so_far = pd.DataFrame({"sum": trust * observed, "trust": trust}).groupby(level).cumsum()
    distance = (so_far["sum"] / so_far["trust"]).to_numpy() - filtered
    squares, products = np.zeros((2, len(HORIZONS)))
    for lag in (2**power for power in range(7)):
        origin = np.flatnonzero(level[:-lag] == level[lag:])
        horizon = ages[origin] - ages[origin + lag]
        variance = gain[origin] * noise[origin] + speed[origin] * horizon + noise[origin + lag]
        # Forecasts that reach further overlap, so each tells less.
        weighted = distance[origin] / variance / lag
        place = np.searchsorted(HORIZONS[1:], horizon + 0.5)
        squares += np.bincount(place, weighted * distance[origin], len(HORIZONS))
        errors = observed[origin + lag] - filtered[origin]
        products += np.bincount(place, weighted * errors, len(HORIZONS))
    tried = np.multiply.outer(SHARES, 1 - PERSISTENCES[:, None] ** HORIZONS).reshape(
        -1, len(HORIZONS)
    )
    kept = 1 - tried[np.argmin(tried**2 @ squares - 2 * tried @ products)]
    return 1 - kept * max(1 - CHANCE / max(kept**2 @ squares, CHANCE), 0)


def _reverting(walk: Drift, shares: np.ndarray) -> Drift:
    """`shares` is (horizons, outputs)."""
    if not shares.any():
        return walk
    periods, history = walk.periods, walk.values[:, :-1]
    mean = np.average(history, axis=1, weights=periods.sizes)
    values = np.concatenate([history, mean[:, None] * shares], axis=1)
    return replace(walk, starts=np.append(walk.starts, horizon_starts(periods)), values=values)


def _smeared(transient: Drift, is_seen: np.ndarray) -> Drift:
    """Duan's estimate, for each level, in every period in which it had no rows."""
    total = (np.exp(transient.values) * is_seen).sum(axis=1, keepdims=True)
    count = is_seen.sum(axis=1, keepdims=True)
    mean = np.log(np.divide(total, count, out=np.ones(total.shape), where=count > 0))
    return replace(transient, values=np.where(is_seen, transient.values, mean))
