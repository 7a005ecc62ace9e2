"""Learn each term's variance, by Fisher scoring on the restricted likelihood.

    minimise  −2 log likelihood(θ) + κ Σₖ (log(θₖ/θ̄) + θ̄/θₖ)

The sum is over the terms of a pool, whose common variance θ̄ is learned too. A level's information
gives the curvature within its grouping, and the last few steps correct it for what couples one
grouping to another (BFGS). The slopes at a step's two ends tell what it gained, so a step that
gained too little is halved.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mtl_dask.model.families import bounded_exp
from mtl_dask.solvers.mixed.evidence import Evidence
from mtl_dask.solvers.mixed.terms import ABSENT, DRIFTS, FILTERED, SHARED, Term, Terms

#: Where learning starts: the variance that a term adds to a row, as a multiple of the noise's.
START_SHARED, START_INTERCEPT, START_SLOPES = 0.3, 0.5, 0.02
#: The range of that multiple. The top also stands for no prior on a shared slope.
LEAST, MOST = 1e-13, 1e10
#: A step multiplies a variance by no less and no more than these.
SHORTEST, LONGEST = 0.03, 30.0
SECANTS = 4
#: A step stands if it brings this share of what its first slope promised.
SUFFICIENT = 0.1
#: Too large a variance costs predictions more than too small a one. So a pool is charged up to this
#: many further degrees of freedom, which matters only where the evidence is weak.
CAUTION = 5.0


class TermSums(NamedTuple):
    #: (terms, outputs), (terms,) and (terms, terms): those of `Evidence`, by term.
    squares: np.ndarray
    edf: np.ndarray
    information: np.ndarray


class Proposal(NamedTuple):
    values: np.ndarray
    #: The fall in deviance that its first slope promises, and that which the last step brought.
    promised: float
    realised: float
    #: The step in the logs that will then have been taken, and the slope at its start.
    last: tuple[np.ndarray, np.ndarray] | None


class Variances:
    """The terms' variances θ, as multiples of the noise variance, while they are learned."""

    def __init__(
        self,
        terms: Terms,
        feature_variance: np.ndarray,
        row_weight: float,
        dispersion: float,
        output: int,
    ) -> None:
        self.terms, self._unit = terms, 1 / row_weight
        #: The largest that a learned one may be.
        self.most = MOST * self._unit
        variance = np.append(feature_variance, 1.0)
        #: For each term, the diagonal of D.
        self.scales = [_scale(terms, term, variance[list(term.columns)]) for term in terms.terms]
        #: What turns θ into the variance of a typical coefficient, or of one period's drift.
        self.units = np.array(
            [
                _drift_unit(terms, term) if term.drift else scale.sum() / max(len(scale), 1)
                for term, scale in zip(terms.terms, self.scales, strict=True)
            ]
        )
        self.learned = np.array([term.is_learned for term in terms.terms], bool)
        self.absolute = np.array([term.sd is not None for term in terms.terms], bool)
        self.values = np.array([self._start(term, output) for term in terms.terms])
        self.values = self._with_absolute(dispersion)
        self._pools = _pools(terms, self.learned)
        self._secants: list[tuple[np.ndarray, np.ndarray]] = []
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self._floor, self._ceiling = np.zeros(len(self.values)), np.full(len(self.values), np.inf)

    def _start(self, term: Term, output: int) -> float:
        if term.variance is not None:
            return MOST * self._unit if term.variance == np.inf else term.variance
        if term.starts:
            return term.starts[output % len(term.starts)]
        if term.drift:
            return self._unit * START_SLOPES
        if term.group == SHARED:
            return (
                self._unit * START_SHARED / (len(term.columns) if term.scaling == "column" else 1)
            )
        is_intercept = term.columns == (self.terms.n_features,)
        return self._unit * (START_INTERCEPT if is_intercept else START_SLOPES)

    def _with_absolute(self, dispersion: float) -> np.ndarray:
        values = self.values.copy()
        for k in np.flatnonzero(self.absolute):
            wanted = (self.terms.terms[k].sd or 0.0) ** 2 / self.units[k] / dispersion
            values[k] = np.clip(wanted, ABSENT, MOST * self._unit)
        return values

    def of_group(self, group: str) -> np.ndarray:
        """The prior variance of each feature's coefficient, and of the intercept."""
        return np.maximum(self._by_term(group)[1].sum(axis=0), ABSENT)

    def of_drift(self, group: str) -> np.ndarray:
        """The variance of a walk's step, and of a transient effect."""
        variances = np.full(len(DRIFTS), ABSENT)
        for term, variance in zip(self.terms.terms, self.values * self.units, strict=True):
            if term.drift and group in (term.group, term.group_or_filter):
                variances[DRIFTS.index(term.drift)] = max(variance, ABSENT)
        return variances

    def _by_term(self, group: str) -> tuple[list[int], np.ndarray]:
        """A group's terms, and what each adds to every variance. Drifts have columns in common."""
        terms = self.terms.terms
        own = [k for k, term in enumerate(terms) if term.group_or_filter == group]
        if group == FILTERED:
            return own, np.array([[terms[k].drift == kind for kind in DRIFTS] for k in own], float)
        variances = np.zeros((len(own), self.terms.n_features + 1))
        for row, k in zip(variances, own, strict=True):
            row[list(terms[k].columns)] = np.maximum(self.scales[k] * self.values[k], ABSENT)
        return own, variances

    def sums(self, evidence: Mapping[str, Evidence]) -> TermSums:
        count, outputs = len(self.values), evidence[SHARED].squares.shape[1]
        sums = TermSums(np.zeros((count, outputs)), np.zeros(count), np.zeros((count, count)))
        for group, found in evidence.items():
            own, variances = self._by_term(group)
            members = (variances / np.maximum(variances.sum(axis=0), ABSENT))[:, found.columns]
            local = np.maximum(members @ found.local_edf, 1e-300)
            sums.squares[own] = members @ found.squares
            sums.edf[own] = np.clip(members @ found.edf, 1e-6 * local, local)
            # What the groupings above take of the edf, they take of the information too.
            left = np.sqrt(sums.edf[own] / local)
            information = members @ found.information @ members.T
            sums.information[np.ix_(own, own)] = information * np.outer(left, left)
        return sums

    def take(self, proposal: Proposal) -> None:
        self.values, self._last = proposal.values, proposal.last

    def propose(self, sums: TermSums, dispersion: np.ndarray, dof: float | None) -> Proposal:
        """A step toward the optimum. `dof` is what the dispersion was estimated from, if it was."""
        values = self._with_absolute(float(dispersion.mean()))
        gain = float(sums.edf @ np.log(values / self.values) ** 2) if self.absolute.any() else 0.0
        # A term that no row informs, such as one on a constant feature, stays as it is.
        if not (learned := self.learned & (sums.information.diagonal() > 1e-60)).any():
            return Proposal(values, gain, 0.0, None)
        information = np.where(learned, sums.information.diagonal(), 1.0)
        pools = [own for pool in self._pools if len(own := pool[learned[pool]])]
        slope = (sums.squares / dispersion).mean(axis=1) - sums.edf
        for pool in pools if self.terms.target is None else ():
            caution = min(CAUTION, self.terms.shrinkage / 3) * (len(pool) > 1)
            slope[pool] -= sums.edf[pool] * caution / (sums.edf[pool].sum() + 2 * CAUTION)
        curvature = sums.information - (np.outer(sums.edf, sums.edf) / dof if dof else 0.0)
        curvature = _positive(curvature * np.outer(learned, learned), np.sqrt(information))
        self._add_priors(slope, curvature, pools)
        slope *= learned
        realised = 0.0
        if self._last is not None:
            step, earlier = self._last
            promised, realised = _gains(step, earlier, slope, information / (sums.edf + 1e-300))
            if realised < SUFFICIENT * promised > 0:
                return Proposal(values * np.exp(-step / 2), promised / 2, 0.0, (step / 2, earlier))
        curvature = self._with_secants(curvature, slope)
        # A variance that has sunk out of sight may come back in one step.
        longest = np.maximum(LONGEST, 0.1 * sums.edf / information)
        floor, ceiling = self._floor.clip(min=LEAST * self._unit), self._ceiling.clip(max=self.most)
        lowest = np.maximum(SHORTEST, floor / self.values).clip(max=1) - 1
        highest = np.minimum(longest, ceiling / self.values).clip(min=1) - 1
        step = _bounded_solve(curvature, slope, lowest * learned, highest * learned)
        factors = self._factors(step, information, pools)
        gain += float(abs(slope @ step))
        return Proposal(values * factors, gain, max(realised, 0), (np.log(factors), slope))

    def _factors(
        self, step: np.ndarray, information: np.ndarray, pools: list[np.ndarray]
    ) -> np.ndarray:
        """The likelihood is close to quadratic in a variance, and the prior in its ratio to θ̄."""
        factors, weight = 1 + step, self.terms.shrinkage
        for pool in pools if self.terms.target is None else ():
            common = np.average(step[pool], weights=1 / self.values[pool])
            by_ratio = (1 + common) * np.clip(1 + step[pool] - common, 0.2, 5)
            factors[pool] *= (by_ratio / factors[pool]) ** (weight / (weight + information[pool]))
        return factors

    def keep_within(self, reach: float) -> None:
        """Of their present logs."""
        self._floor, self._ceiling = np.outer(bounded_exp(np.array([-reach, reach])), self.values)

    def forget_steps(self) -> None:
        """The moments have changed, so earlier slopes say nothing of the curvature."""
        self._last = None

    def _add_priors(
        self, slope: np.ndarray, curvature: np.ndarray, pools: list[np.ndarray]
    ) -> None:
        weight, target = self.terms.shrinkage, self.terms.target
        for pool in pools:
            if target is None:
                common = 1 / np.mean(1 / self.values[pool])
            else:
                columns = [self.terms.terms[k].columns[0] for k in pool]
                common = target[columns] / [self.scales[k][0] for k in pool]
            slope[pool] += weight * (common / self.values[pool] - 1)
            curvature[np.ix_(pool, pool)] += weight * (
                np.eye(len(pool)) - (target is None) / len(pool)
            )

    def _with_secants(self, curvature: np.ndarray, slope: np.ndarray) -> np.ndarray:
        if self._last is not None:
            step, earlier = self._last
            # Only short steps tell the curvature here. A vanishing variance takes long ones.
            short = np.abs(step) < 0.5
            if np.abs(step * earlier)[~short].sum() < 0.1 * abs(step @ earlier):
                self._secants = [*self._secants, (step * short, (earlier - slope) * short)][
                    -SECANTS:
                ]
            else:
                self._secants = []
        for step, change in self._secants:
            expected = curvature @ step
            if 0 < 0.05 * (step @ expected) < step @ change:
                curvature = curvature - (1 - 1e-9) * np.outer(expected, expected) / (
                    step @ expected
                )
                curvature += np.outer(change, change) / (step @ change)
        return curvature


def _gains(
    step: np.ndarray, earlier: np.ndarray, later: np.ndarray, informed: np.ndarray
) -> tuple[float, float]:
    """What a step's first slope promised, and what it gained, from the slopes at its two ends.

    The trapezoid rule serves in the log of a variance plus its coefficients' sampling variance,
    of which sum the variance is now the `informed` share.
    """
    informed = informed.clip(1e-9, 1)
    shrinking = 1 + informed * np.expm1(-step)
    length = -np.log1p(informed * np.expm1(-step)) / informed
    promised = float(length @ (earlier * shrinking * np.exp(step)))
    return promised, (promised + float(length @ later)) / 2


def _drift_unit(terms: Terms, term: Term) -> float:
    """Over n periods, a walk varies about its mean by n/6 steps."""
    assert terms.periods is not None
    return 6 / (terms.periods.ages[0] + 1) if term.drift == "walk" else 1.0


def _scale(terms: Terms, term: Term, variance: np.ndarray) -> np.ndarray:
    if term.drift == "walk" and term.columns:
        return _drift_unit(terms, term) * terms.time_columns[term.group].walk_scales
    if term.drift:
        return np.ones(len(variance))
    if term.scaling == "term":
        return np.ones(len(variance)) / (variance.sum() or 1)
    return 1 / variance if term.scaling == "column" else np.ones(len(variance))


def _pools(terms: Terms, learned: np.ndarray) -> list[np.ndarray]:
    """A given target holds for all the task's terms, in place of their pools."""
    pools: dict[tuple[str, str], list[int]] = {}
    for k in np.flatnonzero(learned).tolist():
        term = terms.terms[k]
        if terms.target is not None:
            if term.group == terms.groups[0]:
                pools.setdefault((term.group, ""), []).append(k)
        elif term.pool:
            pools.setdefault((term.group, term.pool), []).append(k)
    return [np.array(pool) for pool in pools.values()]


def _positive(matrix: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Terms that the data cannot tell apart, or from the noise, leave it singular."""
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    return (vectors * np.maximum(values, 0.01)) @ vectors.T * np.outer(scale, scale)


def _bounded_solve(
    matrix: np.ndarray, side: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Minimise ½ xᵀ matrix x − sideᵀx within bounds, by the primal-dual active set method."""
    scale = np.sqrt(matrix.diagonal())
    matrix, side = matrix / np.outer(scale, scale) + 1e-13 * np.eye(len(side)), side / scale
    low, high = low * scale, high * scale
    x, held = np.zeros(len(side)), low == high
    for _ in range(20):
        free = np.flatnonzero(~held)
        x[free] += np.linalg.solve(matrix[np.ix_(free, free)], (side - matrix @ x)[free])
        wanted = x + (side - matrix @ x) / matrix.diagonal()
        outside = (wanted < low) | (wanted > high) | (low == high)
        x = np.where(outside, np.clip(wanted, low, high), x)
        if (outside == held).all():
            break
        held = outside
    return np.clip(x, low, high) / scale
