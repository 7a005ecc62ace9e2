"""The variances and coefficients of one linear predictor, learned on one system after another."""

from dataclasses import replace

import numpy as np

from mtl_dask.errors import DataError
from mtl_dask.model.families import Family
from mtl_dask.solvers.mixed.covariance import learn_covariance
from mtl_dask.solvers.mixed.crossed import Estimate, WarmStart
from mtl_dask.solvers.mixed.evidence import Evidence
from mtl_dask.solvers.mixed.noise import TaskNoise
from mtl_dask.solvers.mixed.signs import Signs, solve_with_signs
from mtl_dask.solvers.mixed.system import Factorized, Priors, System
from mtl_dask.solvers.mixed.terms import ABSENT, FILTERED, FLAT, SHARED, Term, Terms
from mtl_dask.solvers.mixed.variances import TermSums, Variances

MOST_ROUNDS, SAMPLED_TASKS = 200, 10_000
#: After so many rounds the tasks' noise stays as it is, so that the variances can settle.
NOISE_ROUNDS = 10
#: Classes that a term separates would raise its variance for ever.
MOST_LINK_VARIANCE = 100.0
#: Below this dispersion, counts that seem to differ in it do so by chance.
OVERDISPERSED = 1.25


class Learner:
    def __init__(self, system: System, family: Family, signs: Signs) -> None:
        self.system, self.signs, self.warm = system, signs, WarmStart()
        self.terms = terms = _without_idle_terms(system, family)
        self._least_dispersion = family.least_dispersion
        #: σ², where it is not to be learned.
        self._known = terms.dispersion or (None if family.has_dispersion else 1.0)
        total, n = system.main.total, terms.n_features
        spread = total.squares()[0, n:] / system.main.observations + 1e-200
        self.dispersion = np.full(len(spread), self._known) if self._known else spread
        if family.least_dispersion and not self._known:
            self.dispersion = np.full(len(spread), family.least_dispersion)
        feature_variance, row_weight = system.standardization.variance, system.main.row_weight
        self.variances = Variances(
            terms, feature_variance, row_weight, float(self.dispersion.mean())
        )
        if not family.has_dispersion:
            self.variances.most = MOST_LINK_VARIANCE
        self.noise = TaskNoise(power=float(family.link == "identity"))
        self.evidence: dict[str, Evidence] = {}
        self.sums: TermSums | None = None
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
        terms, observations = self.terms, self.system.main.observations
        if not terms.restricted:
            return observations
        flat = terms.free_intercept + len(self.system.main.groupings[0].labels) * any(
            term.variance == FLAT for term in terms.terms
        )
        if self.sums is not None:
            flat += round(self.sums.edf[[term.variance == np.inf for term in terms.terms]].sum())
        return observations - flat

    def learn(self, tolerance: float, rounds: int = MOST_ROUNDS, own_noise: bool = False) -> float:
        """Step until a step gains less than `tolerance` in deviance. Returns the last one's gain.

        With `own_noise`, the tasks' noise is learned too, from the system's cells.
        """
        self.variances.forget_steps()
        for number in range(rounds):
            self.rounds += 1
            updates_noise = own_noise and number < NOISE_ROUNDS
            self.priors = self._priors(reweighted=own_noise)
            squares = self.measure(tolerance, errors=updates_noise)
            assert self.sums is not None
            gain = self.variances.step(
                self.sums, self.dispersion, self._estimate_dispersion(squares)
            )
            task = self.evidence[self.system.main.groupings[0].name]
            self.noise, own = self.noise.with_effects(
                task.level_squares / self.dispersion[0], task.level_edf
            )
            gain += own
            if updates_noise:
                earlier, self.noise = self.noise, self.noise_from(task.level_errors)
                gain += self.noise.distance(earlier) ** 2 * task.level_edf.sum()
            if gain < tolerance:
                break
        self.priors = self._priors(reweighted=own_noise)
        self.converged = rounds < MOST_ROUNDS or gain < max(tolerance, 1e-2)
        return gain

    def learn_on_sample(self, tolerance: float, own_noise: bool) -> float:
        """Among many tasks, take the first steps on some. Returns the last steps' tolerance."""
        system, step = self.system, int(self.system.main.bounds[-1]) // SAMPLED_TASKS
        if (
            step < 3
            or system.series
            or not system.is_reweightable
            or not self.terms.shrinkage
            or self.noise.variances is not None
        ):
            return tolerance
        self.system = replace(system, hierarchies=[system.main.sample(step)])
        # What the sample's error is worth, in deviance on all the tasks.
        error = float(self.variances.learned.sum() * step)
        self.learn(error / step, own_noise=own_noise)
        self.system, self.noise = system, replace(self.noise, variances=None)
        return max(tolerance, 5 * error)

    def measure(self, tolerance: float, errors: bool = False) -> np.ndarray:
        """Gather the evidence under the present priors. Returns the penalised squared errors."""
        accuracy = min(1e-2, np.sqrt(tolerance / self.system.main.observations))
        unpinned = replace(self.priors, pinned={})
        squares, self.evidence = self.system.evidence(unpinned, self.warm, accuracy, errors)
        self.sums = self.variances.sums(self.evidence)
        self._estimate_dispersion(squares)
        return squares

    def noise_from(self, errors: np.ndarray) -> TaskNoise:
        """Given each task's squared errors about their mean."""
        task = self.system.main.groupings[0]
        dof = task.observations - 1 - self.evidence[task.name].slope_edf
        noise, pooled = self.noise.with_errors(errors, dof), errors.sum() / max(dof.sum(), 1)
        if not (least := self._least_dispersion) or noise.variances is None:
            return noise
        if pooled < OVERDISPERSED * least:
            return replace(noise, variances=None)
        # No task's counts vary less than Poisson's, however few and equal they happen to be.
        own = noise.variances * pooled / np.average(noise.variances, weights=np.maximum(dof, 1e-9))
        own = np.maximum(own, least)
        return replace(noise, variances=own / np.exp(np.log(own).mean()))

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

    def solve(self, accuracy: float) -> None:
        solved = solve_with_signs(self.system, self.priors, self.signs, self.warm, accuracy)
        self.estimate, self.chains, self.priors = solved
        if self.sums and not self.variances.absolute.any() and not self.priors.pinned:
            self._estimate_dispersion(self.estimate.squares)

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

    def _priors(self, reweighted: bool = False) -> Priors:
        """With `reweighted`, the tasks' precisions are applied to their cells."""
        variances = {
            group: self.variances.of_group(group) for group in (SHARED, *self.terms.groups)
        }
        variances[FILTERED] = self.variances.of_drift(FILTERED)
        precision = self.noise.precision if reweighted else None
        pinned = self.priors.pinned if hasattr(self, "priors") else {}
        return Priors(variances, precision, self.noise.spread, pinned=pinned)

    def _estimate_dispersion(self, squares: np.ndarray) -> float | None:
        """Returns the degrees of freedom behind it, or None if it is known or at its least."""
        if self._known:
            return None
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
        found = errors / max(dof, 1e-6 if given.any() else 1)
        self.dispersion = np.maximum(found, self._least_dispersion)
        return max(dof, 1) if (found >= self._least_dispersion).all() else None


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
