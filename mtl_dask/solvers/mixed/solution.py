"""What a fit found, in the features' own units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.model import Coefficients, Uncertainty
from mtl_dask.model.drift import Drift
from mtl_dask.model.effects import Effects
from mtl_dask.model.families import Family
from mtl_dask.model.terms import FittedTerm, Noise
from mtl_dask.solvers.mixed.covariance import deviance
from mtl_dask.solvers.mixed.crossed import Estimate
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.drift import drift_tables, given_terms
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.leverage import leverage_odds
from mtl_dask.solvers.mixed.posterior import posterior
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.terms import ABSENT, SHARED, Term


def predictor_of(learners: Sequence[Learner], estimates: Sequence[Estimate]) -> Predictor:
    """With the learners' outputs side by side."""
    parts = list(map(_effects, learners, estimates))
    drifts: list[list[Drift]] = [[] for _ in parts]
    for part, own, learner, estimate in zip(parts, drifts, learners, estimates, strict=True):
        for drift, latest in drift_tables(learner, estimate):
            part[drift.group].coefficients.intercepts[:] += latest
            own.append(drift)
    effects = {name: _side_by_side([part[name] for part in parts]) for name in parts[0]}
    joined = tuple(map(_drifts_side_by_side, zip(*drifts, strict=True)))
    return Predictor(learners[0].terms.groups[0], effects, joined)


@dataclass(frozen=True)
class Solution:
    predictor: Predictor
    family: Family
    #: For each output, σ² for a typical task's row of weight one.
    dispersion: np.ndarray
    #: The grouping whose levels have a noise variance each, and those as multiples of σ².
    noise_group: str
    noise: np.ndarray | None
    #: The factor on each one's weights, where some are wild.
    precision: np.ndarray | None
    terms: tuple[Term, ...]
    #: (terms, outputs): θ, the standard deviation of a term's coefficients, and their edf.
    variances: np.ndarray
    deviations: np.ndarray
    edf: np.ndarray
    #: By grouping: the rows of each level.
    rows: Mapping[str, np.ndarray]
    feature_means: np.ndarray
    row_weight: float
    is_sharded: bool
    converged: bool
    rounds: int
    passes: int
    #: Whether the mean is averaged over the posterior, as it was in the fit.
    averaged: bool
    #: Few callers need these, so they are left as work to do. The first takes a count of
    #: features, and perhaps the codes of some tasks.
    uncertainty: Callable[..., Uncertainty]
    task_covariance: Callable[[], np.ndarray]
    log_likelihood: Callable[[], float]
    #: For each output, given training rows, their codes and their working weights.
    leverage_odds: Callable[[Block, Mapping[str, np.ndarray], np.ndarray], np.ndarray]
    #: Under a link: the penalised deviance, and what the last step gained.
    objective: float = np.nan
    gain: float = np.nan
    #: Under a log link: the range within which the predictor is held, before any offset.
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(
        cls,
        learners: Sequence[Learner],
        family: Family,
        design: Design,
        passes: int,
    ) -> "Solution":
        first, predictor = learners[0], predictor_of(learners, [each.estimate for each in learners])
        groupings = {name: grouping for name, (grouping, _) in first.system.groupings.items()}
        inner, standardization = first.system.main.groupings[0], first.system.standardization
        noise = first.noise
        variances, deviations, edf = map(np.hstack, zip(*map(_term_figures, learners), strict=True))
        return cls(
            predictor.with_labels(design.labels),
            family,
            np.concatenate([learner.dispersion for learner in learners]),
            inner.name,
            None if noise is None else noise[np.argsort(inner.labels)],
            first.sorted_precision,
            given_terms(first.terms),
            variances,
            deviations,
            edf,
            {name: g.rows[np.argsort(g.labels)].astype(np.int64) for name, g in groupings.items()},
            (standardization.origin + standardization.mean)[: first.terms.n_given],
            first.system.main.row_weight,
            first.system.main.cells.client is not None,
            all(learner.converged and learner.warm.converged for learner in learners),
            first.rounds,
            passes,
            bool(first.variances.learned.any()),
            partial(_uncertainty, first),
            partial(_task_covariance, first),
            partial(_log_likelihood, first),
            partial(_leverage_odds, learners),
        )

    @property
    def fitted_terms(self) -> tuple[FittedTerm, ...]:
        flat = np.array([np.inf if term.variance == np.inf else 1.0 for term in self.terms])[
            :, None
        ]
        figures = self.deviations * flat, np.sqrt(self.variances * self.dispersion) * flat, self.edf
        return tuple(
            FittedTerm(term.group, term.name, list(term.columns), *own)
            for term, *own in zip(self.terms, *figures, strict=True)
        )

    @property
    def fitted_noise(self) -> Noise:
        if self.noise is None:
            return Noise(self.dispersion, self.row_weight)
        # The mean over all tasks would be that of a wild one.
        usual = np.minimum(self.noise, np.quantile(self.noise, 0.95, method="lower")).mean()
        return Noise(
            self.dispersion, self.row_weight, self.noise_group, np.append(self.noise, usual)
        )

    def further_effects(self, features: int) -> tuple[Effects, ...]:
        """All that `task_coefficients` leaves out."""
        further = []
        for name, effects in self.predictor.effects.items():
            if name in (SHARED, self.predictor.task):
                first, (slopes, intercepts) = (
                    np.searchsorted(effects.columns, features),
                    effects.coefficients,
                )
                rest = Coefficients(slopes[..., first:].copy(), 0 * intercepts)
                effects = replace(effects, columns=effects.columns[first:], coefficients=rest)
            further.append(effects)
        return tuple(further)

    def task_coefficients(self, features: int) -> Coefficients:
        """The shared coefficients plus each task's own, for the first features."""
        shared, own = (self.predictor.effects[name] for name in (SHARED, self.predictor.task))
        count = np.searchsorted(own.columns, features)
        if count == features:
            slopes = own.coefficients.slopes[..., :count] + shared.coefficients.slopes[..., :count]
        else:
            slopes = shared.coefficients.slopes[..., :features].repeat(len(own.labels) + 1, axis=0)
            slopes[..., own.columns[:count]] += own.coefficients.slopes[..., :count]
        return Coefficients(slopes, own.coefficients.intercepts + shared.coefficients.intercepts)


def _effects(learner: Learner, estimate: Estimate) -> dict[str, Effects]:
    """Without the slopes of any time columns."""
    system, n, given = learner.system, learner.terms.n_features, learner.terms.n_given
    centre, outputs = system.main.centre, estimate.shared.shape[1]
    slopes, intercept = estimate.shared[:-1].T, estimate.shared[-1] + centre[n:]
    shared = Coefficients(slopes[None, :, :given].copy(), (intercept - slopes @ centre[:n])[None])
    no_labels, no_variance = np.empty(0, np.int64), np.zeros((1, outputs))
    found = {SHARED: Effects(SHARED, no_labels, np.arange(given), shared, no_variance)}
    for hierarchy in system.hierarchies:
        ranks = [np.argsort(grouping.labels) for grouping in hierarchy.groupings]
        for number, grouping in enumerate(hierarchy.groupings):
            name, order = grouping.name, ranks[number]
            prior = learner.priors.variances[name]
            used = np.flatnonzero(prior[hierarchy.random_columns[:-1]] > ABSENT)
            used = used[np.argsort(hierarchy.random_columns[used])]
            columns, values = hierarchy.random_columns[used], estimate.deviations[name]
            slopes, intercepts = (
                np.zeros((len(order) + 1, outputs, len(used))),
                np.zeros((len(order) + 1, outputs)),
            )
            slopes[:-1] = values[order[:, None], used].mT
            intercepts[:-1] = values[order, -1] - slopes[:-1] @ centre[columns]
            new = prior[columns] @ system.standardization.variance[columns] + prior[-1]
            variance = np.append(estimate.variances[name][order] / learner.dispersion[0], new)
            outer = hierarchy.groupings[number + 1].name if number + 1 < len(ranks) else ""
            kept = np.searchsorted(columns, given)
            found[name] = Effects(
                name,
                grouping.labels[order],
                columns[:kept],
                Coefficients(np.ascontiguousarray(slopes[..., :kept]), intercepts),
                np.outer(variance, learner.dispersion),
                outer,
                grouping.parent[order] if outer else None,
            )
    return found


def _side_by_side(parts: Sequence[Effects]) -> Effects:
    if len(parts) == 1:
        return parts[0]
    arrays = zip(*((*part.coefficients, part.variance) for part in parts), strict=True)
    slopes, intercepts, variance = (np.concatenate(each, axis=1) for each in arrays)
    return replace(parts[0], coefficients=Coefficients(slopes, intercepts), variance=variance)


def _drifts_side_by_side(parts: Sequence[Drift]) -> Drift:
    names = ("values", "variance", "step_variance")
    arrays: dict[str, Any] = {
        name: np.concatenate([vars(part)[name] for part in parts], -1) for name in names
    }
    return replace(parts[0], **arrays)


def _term_figures(learner: Learner) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    variances, ones = learner.variances, np.ones(len(learner.dispersion))
    own = variances.values * variances.units
    edf = np.full(len(own), np.nan) if learner.sums is None else learner.sums.edf
    return (
        np.outer(variances.values, ones),
        np.sqrt(np.outer(own, learner.dispersion)),
        np.outer(edf, ones),
    )


def _uncertainty(learner: Learner, features: int, tasks: np.ndarray | None = None) -> Uncertainty:
    if learner.sums is None:
        learner.measure(1e-3)
    system, task = learner.system, learner.terms.groups[0]
    root = system.shared_root(learner.priors, learner.chains)
    number = [hierarchy is system.groupings[task][1] for hierarchy in system.hierarchies].index(
        True
    )
    root = root[np.argsort(system.main.columns)][system.hierarchies[number].columns]
    factorization, shared, _ = learner.chains[number]
    found = posterior(factorization, shared, root, task, features, learner.dispersion, tasks)
    levels = system.main.groupings[0]
    if learner.noise is None or levels.name != task:
        return found
    # The noise has its part in a coefficient's error as far as the rows have a say in it.
    own = learner.noise if learner.precision is None else learner.noise * learner.precision
    factors = 1 + learner.evidence[task].informed * (own - 1)
    factors = factors[np.argsort(levels.labels)][slice(None) if tasks is None else tasks]
    return replace(found, noise=found.noise * np.append(factors, 1)[:, None])


def _leverage_odds(
    learners: Sequence[Learner], block: Block, codes: Mapping[str, np.ndarray], weights: np.ndarray
) -> np.ndarray:
    pairs = zip(learners, weights.T, strict=True)
    return np.column_stack([leverage_odds(each, block, codes, own) for each, own in pairs])


def _task_covariance(learner: Learner) -> np.ndarray:
    """(outputs, features + 1, features + 1), with the intercept last and taken at zero."""
    task, n = learner.terms.groups[0], learner.terms.n_features
    hierarchy, rotation = learner.system.groupings[task][1], learner.priors.rotation
    columns = hierarchy.random_columns
    variances = learner.priors.variances[task][columns]
    factor = np.diag(np.sqrt(variances) * (variances > ABSENT))
    root = np.zeros((n + 1, len(columns)))
    root[columns] = factor if rotation is None else rotation @ factor
    root[-1] -= hierarchy.centre[:n] @ root[:-1]
    return learner.dispersion[:, None, None] * (root @ root.T)


def _log_likelihood(learner: Learner) -> float:
    """Of a Gaussian model with no crossed groupings; else NaN."""
    if learner.system.crossing is not None or learner.family.link != "identity":
        return np.nan
    terms, hierarchy, (factorized,) = learner.terms, learner.system.main, learner.chains
    value = deviance(factorized, learner.dof, terms.restricted)
    value -= hierarchy.observations * np.log(hierarchy.row_weight)
    # Coefficients that have no prior are integrated out in their own units.
    flat = [j for term in terms.terms if term.variance == np.inf for j in term.columns]
    is_flat = np.isin(hierarchy.order[factorized.shared.used], flat) & (
        factorized.shared.system.diagonal() > 0
    )
    value += terms.restricted * np.log(factorized.shared.ridges[is_flat]).sum()
    return float(-value * len(learner.dispersion) / 2)
