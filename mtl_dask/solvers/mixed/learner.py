"""The variances and coefficients of one linear predictor, learned on one system after another."""

from dataclasses import replace

import numpy as np

from mtl_dask.errors import DataError
from mtl_dask.model.families import Family
from mtl_dask.solvers.mixed.covariance import learn_covariance
from mtl_dask.solvers.mixed.crossed import Estimate, WarmStart
from mtl_dask.solvers.mixed.dispersion import Deviance
from mtl_dask.solvers.mixed.evidence import Evidence
from mtl_dask.solvers.mixed.noise import noise_multiples
from mtl_dask.solvers.mixed.signs import Signs, solve_with_signs
from mtl_dask.solvers.mixed.system import Factorized, Priors, System
from mtl_dask.solvers.mixed.terms import ABSENT, FILTERED, FLAT, SHARED, Term, Terms
from mtl_dask.solvers.mixed.variances import Proposal, TermSums, Variances

MOST_ROUNDS, SAMPLED_TASKS = 200, 10_000
#: The error in a sum of squared errors, as a share of the target's own squares.
ROUNDING = 1e-13
#: Classes that a term separates would raise its variance for ever.
MOST_LINK_VARIANCE = 100.0


class Learner:
    def __init__(self, system: System, family: Family, signs: Signs, output: int = 0) -> None:
        self.system, self.signs, self.warm = system, signs, WarmStart()
        self.terms = terms = _without_idle_terms(system, family)
        self.family = family
        #: Under a link, where the dispersion is learned.
        self.deviance: Deviance | None = None
        #: σ², where it is not to be learned.
        self._known = terms.dispersion or (None if family.has_dispersion else 1.0)
        total, n = system.main.total, terms.n_features
        spread = total.squares()[0, n:] / system.main.observations + 1e-200
        self.dispersion = np.full(len(spread), self._known) if self._known else spread
        if family.least_dispersion and not self._known:
            self.dispersion = np.full(len(spread), family.least_dispersion)
        feature_variance, row_weight = system.standardization.variance, system.main.row_weight
        self.variances = Variances(
            terms, feature_variance, row_weight, float(self.dispersion.mean()), output
        )
        if not family.has_dispersion:
            self.variances.most = MOST_LINK_VARIANCE
        elif family.least_dispersion:
            # Large counts weigh much, which says nothing of how far their logs lie apart.
            self.variances.most = max(self.variances.most, MOST_LINK_VARIANCE)
        #: For each innermost level: the factor on its weights where some are wild, and its noise
        #: as a multiple of the dispersion where they differ.
        self.precision: np.ndarray | None = None
        self.noise: np.ndarray | None = None
        #: Whether those factors are applied to the cells here, and not to the rows.
        self._weighs_cells = False
        self.evidence: dict[str, Evidence] = {}
        self.sums: TermSums | None = None
        #: What the dispersion was estimated from, unless it is known or at a bound.
        self._dispersion_dof: float | None = None
        self.converged, self.rounds = True, 0
        self.priors = self._priors()
        self.estimate: Estimate
        self.chains: list[Factorized]

    @property
    def learns(self) -> bool:
        """Whether any prior depends on the data."""
        follows_noise = self.variances.absolute.any() and not self._known
        return bool(self.variances.learned.any() or follows_noise)

    @property
    def dof(self) -> float:
        """The observations, less the coefficients that have no prior."""
        terms = self.terms
        observations = self.deviance.dof if self.deviance else self.system.main.observations
        if not terms.restricted:
            return observations
        flat = terms.free_intercept + len(self.system.main.groupings[0].labels) * any(
            term.variance == FLAT for term in terms.terms
        )
        if self.sums is not None:
            flat += round(self.sums.edf[[term.variance == np.inf for term in terms.terms]].sum())
        return observations - flat

    def learn(self, tolerance: float, errors: bool = False) -> None:
        """Step until a step gains less than `tolerance` in deviance. `errors` is for `measure`."""
        self.variances.forget_steps()
        for _ in range(MOST_ROUNDS):
            self.measure(tolerance, errors)
            proposal = self.propose()
            self.take(proposal)
            gain = proposal.promised - self._rounding_gain()
            if gain < tolerance:
                break
        self.converged = gain < max(tolerance, 1e-2)

    def _rounding_gain(self) -> float:
        """What a step may seem to gain where the errors are next to nothing beside the target."""
        squares = self.system.main.total.squares()[0, self.terms.n_features :]
        rows = self.system.main.observations
        return float(rows * np.max(ROUNDING * squares / rows / self.dispersion) ** 2)

    def propose(self) -> Proposal:
        """The variances' next step, from the last measurement."""
        assert self.sums is not None
        self.rounds += 1
        return self.variances.propose(self.sums, self.dispersion, self._dispersion_dof)

    def take(self, proposal: Proposal) -> None:
        self.variances.take(proposal)
        self.priors = self._priors()

    def weigh(self, precision: np.ndarray | None, cells: bool = False) -> None:
        """Scale the tasks' priors by these factors, and their `cells` unless the rows have been."""
        self.precision, self._weighs_cells = precision, cells
        self.priors = self._priors()

    @property
    def edf(self) -> float:
        return float(self.sums.edf.sum()) if self.sums else 0.0

    def learn_on_sample(self, tolerance: float) -> float:
        """Among many tasks, take the first steps on some. Returns the last steps' tolerance."""
        system, step = self.system, int(self.system.main.bounds[-1]) // SAMPLED_TASKS
        if step < 3 or system.series or not system.is_reweightable or not self.terms.shrinkage:
            return tolerance
        precision = self.precision
        self.system = replace(system, hierarchies=[system.main.sample(step)])
        self.weigh(None if precision is None else precision[system.main.every(step)], cells=True)
        # What the sample's error is worth, in deviance on all the tasks.
        error = float(self.variances.learned.sum() * step)
        self.learn(error / step)
        self.system = system
        self.weigh(precision, cells=True)
        return max(tolerance, 5 * error)

    def measure(self, tolerance: float, errors: bool = False) -> np.ndarray:
        """Gather the evidence under the present priors. Returns the penalised squared errors."""
        accuracy = min(1e-2, np.sqrt(tolerance / self.system.main.observations))
        self.chains = []
        self.chains = self.system.factorized(replace(self.priors, pinned={}))
        squares, self.evidence = self.system.evidence(self.chains, self.warm, accuracy, errors)
        self.sums = self.variances.sums(self.evidence)
        self.estimate_dispersion(squares)
        return squares

    def noise_of_cells(self) -> np.ndarray | None:
        """From a measurement with errors. A task's drift counts toward it."""
        task = self.system.main.groupings[0]
        evidence = self.evidence[task.name]
        dof = task.observations - evidence.level_edf + evidence.drift_edf
        return noise_multiples(evidence.level_errors, dof, self.precision)

    def correlate(self, shrinkage: float) -> None:
        """Learn the task's full covariance, from the diagonal one."""
        hierarchy, terms = self.system.main, self.terms
        variances = self.priors.variances[terms.groups[0]]
        columns = hierarchy.random_columns[variances[hierarchy.random_columns] > ABSENT]
        if terms.target is not None:
            start = np.diag(np.sqrt(terms.target[columns]))
        else:
            # L-BFGS cannot revive a variance that starts out of sight.
            scale = np.append(self.system.standardization.variance, 1.0)[columns]
            least = (1e-5 if shrinkage else 0.1) / hierarchy.row_weight / scale
            start = np.diag(np.sqrt(np.maximum(variances[columns], least)))
        self.priors, self.converged = learn_covariance(
            self.system, self.priors, start, shrinkage, self.dof
        )

    def solve(self, accuracy: float, is_measured: bool = False) -> None:
        """If the present priors have been measured, their eliminations serve again."""
        if is_measured and not self.signs:
            self.estimate = self.system.solve(self.chains, self.warm, accuracy)
        else:
            self.chains = []
            solved = solve_with_signs(self.system, self.priors, self.signs, self.warm, accuracy)
            self.estimate, self.chains, self.priors = solved
        if self.sums and not self.variances.absolute.any() and not self.priors.pinned:
            self.estimate_dispersion(self.estimate.squares)
        self.estimate = self.estimate._replace(variances=self._level_variances())

    def hold_dispersion(self, dispersion: float) -> None:
        """Until a pass brings the deviance that it is learned from."""
        if not self._known:
            self.dispersion = np.array([dispersion])

    @property
    def sorted_precision(self) -> np.ndarray | None:
        precision, task = self.precision, self.system.main.groupings[0]
        return None if precision is None else precision[np.argsort(task.labels)]

    def move_to(self, estimate: Estimate, variances: np.ndarray, dispersion: float) -> None:
        self.estimate = estimate
        self.variances.values = variances.copy()
        self.dispersion = np.array([dispersion])
        self.priors = self._priors()

    def limit_level_variances(self, most: float) -> None:
        variances = {name: own.clip(max=most) for name, own in self.estimate.variances.items()}
        self.estimate = self.estimate._replace(variances=variances)

    def posterior_change(self, earlier: Estimate) -> float:
        """The gain from giving the levels' posteriors the variances that were last measured."""
        gain = 0.0
        for name, own in self._level_variances().items():
            before = earlier.variances[name]
            change = (own - before) / (own + before + 1e-300)
            gain += 2 * self.evidence[name].level_edf @ change**2
        return gain

    def _level_variances(self) -> dict[str, np.ndarray]:
        variances = {}
        for name, (grouping, _) in self.system.groupings.items():
            edf = self.evidence[name].level_edf.clip(min=0) if self.evidence else 0.0
            variances[name] = self.dispersion[0] * edf / grouping.weight
        if self.priors.precision is not None:
            variances[self.system.main.groupings[0].name] /= self.priors.precision
        return variances

    def penalty(self, estimate: Estimate) -> float:
        """What the present priors charge for some coefficients."""
        total = np.square(estimate.shared[:-1]).sum(axis=1) @ (
            1 / self.priors.variances[SHARED][:-1]
        )
        for name, (_, hierarchy) in self.system.groupings.items():
            variances = self.priors.variances[name][hierarchy.random_columns]
            squares = np.square(estimate.deviations[name]).sum(axis=2) @ (1 / variances)
            is_task = name == self.system.main.groupings[0].name and self.priors.spread is not None
            total += (squares / self.priors.spread if is_task else squares).sum()
        if series := self.system.series:
            walk, transient = estimate.deviations[FILTERED].swapaxes(0, 1)
            steps = np.diff(walk) ** 2 @ (-1 / np.diff(series.periods.ages))
            squares = np.column_stack([steps, transient**2 @ series.periods.sizes])
            squares = squares @ (1 / self.priors.variances[FILTERED])
            total += (squares if self.priors.spread is None else squares / self.priors.spread).sum()
        return float(total)

    def _priors(self) -> Priors:
        variances = {
            group: self.variances.of_group(group) for group in (SHARED, *self.terms.groups)
        }
        variances[FILTERED] = self.variances.of_drift(FILTERED)
        precision = self.precision if self._weighs_cells else None
        spread = None if self.precision is None else 1 / self.precision
        pinned = self.priors.pinned if hasattr(self, "priors") else {}
        return Priors(variances, precision, spread, pinned=pinned)

    def estimate_dispersion(self, squares: np.ndarray) -> None:
        if self._known or (self.family.link != "identity" and not self.deviance):
            return
        assert self.sums is not None
        # A prior that is given does not scale with the noise, so it tells nothing of it.
        given = (
            self.variances.absolute
            if self.variances.learned.any()
            else np.ones(len(self.sums.edf), bool)
        )
        given = given & [term.variance not in (np.inf, FLAT) for term in self.terms.terms]
        dof = self.dof - self.sums.edf[given].sum()
        if self.dof <= 0 and not self.terms.shrinkage:
            observations = self.system.main.observations
            raise DataError(
                f"{observations:g} sample(s) are too few to learn a covariance beside "
                f"{observations - self.dof:g} unpenalised coefficient(s)"
            )
        errors = np.maximum(squares - self.sums.squares[given].sum(axis=0), 1e-14 * squares)
        dof = max(dof, 1e-6 if given.any() else 1)
        least, most = self.family.least_dispersion, np.inf
        if self.deviance:
            errors = errors + self.deviance.excess
            least, most = np.maximum(self.deviance.bounds, least)
        self.dispersion = np.clip(errors / dof, least, most)
        self._dispersion_dof = max(dof, 1) if (self.dispersion == errors / dof).all() else None


def _without_idle_terms(system: System, family: Family) -> Terms:
    """A task's slope on a feature that is constant within it would only repeat its intercept.

    And with one row in each period, a transient effect would only repeat the noise, unless that is
    Poisson's, which grows more slowly with the mean.
    """
    terms, hierarchy = system.terms, system.main
    constant = np.append(hierarchy.constant, False)
    if not terms.shrinkage or terms.target is not None:
        constant[:-1] &= hierarchy.total.squares()[0, np.argsort(hierarchy.order)] == 0

    def is_idle(term: Term) -> bool:
        if term.group_or_filter == FILTERED and system.series:
            is_noise = not system.series.has_repeats and family.name != "poisson"
            return term.drift == "transient" and is_noise
        return term.group == hierarchy.groupings[0].name and all(constant[list(term.columns)])

    kept = [term for term in terms.terms if not (term.is_learned and is_idle(term))]
    return replace(terms, terms=tuple(kept))
