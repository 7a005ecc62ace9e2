"""Fits of a sample of the rows: to choose terms, and to check them beside simpler forms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mtl_dask.estimators.mixed_problem import EQUAL_WEIGHTS, MixedProblem
from mtl_dask.model.families import NegativeBinomial, Poisson
from mtl_dask.selection.checking import Losses
from mtl_dask.selection.screening import Residuals, working_residuals
from mtl_dask.selection.terms import Choice
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.stopping import TRIAL, Stopping


@dataclass(frozen=True)
class Trial:
    problem: MixedProblem
    #: With the basis's columns.
    design: Design
    solution: Solution

    @cached_property
    def losses(self) -> Losses:
        return Losses.of_fit(self.solution, self.design)

    @classmethod
    def of(cls, problem: MixedProblem, stopping: Stopping) -> "Trial":
        design = problem.expanded()
        return cls(problem, design, problem.fit(design, stopping))

    @property
    def continued(self) -> MixedProblem:
        """The same problem, which sets out from this solution."""
        solution = self.solution
        predictor = replace(solution.predictor, basis=self.problem.choice.basis)
        start = Start(predictor, solution.dispersion[0])
        return replace(self.problem, family=solution.family, start=start)

    def judged(self, losses: Losses) -> Losses:
        """With the tasks weighed as in this fit."""
        return losses.weighted(self.solution.precision)

    def surely_loses_to(self, losses: Losses) -> bool:
        return self.judged(losses).surely_beat(self.judged(self.losses))

    def stepped_down(self, form: str, stopping: Stopping, **changes: Any) -> "Trial":
        forms = (*self.problem.stepped_down, form)
        return Trial.of(replace(self.problem, start=None, stepped_down=forms, **changes), stopping)


class Trials:
    """Each sets out from the last."""

    def __init__(self, problem: MixedProblem) -> None:
        self._problem = problem
        #: The first terms that were tried, and their losses.
        self._first: tuple[Choice, Losses] | None = None

    def fit(self, choice: Choice) -> tuple[Solution, Residuals]:
        trial = Trial.of(replace(self._problem, choice=choice), TRIAL)
        self._problem = trial.continued
        self._first = self._first or (choice, trial.losses)
        return trial.solution, working_residuals(trial.solution, trial.design)

    def checked(self, choice: Choice, intercepts: Choice | None, stopping: Stopping) -> Trial:
        """The fit of these terms, or of a simpler form where that is clearly better.

        `intercepts` has no feature at all. It is None where the user has named some terms.
        """
        best = Trial.of(replace(self._problem, choice=choice), stopping)
        if best.solution.precision is not None:
            equal = best.stepped_down(EQUAL_WEIGHTS, stopping)
            protects_others = best.judged(best.losses).beat(best.judged(equal.losses))
            best = equal if equal.losses.beat(best.losses) and not protects_others else best
        if isinstance(best.problem.family, NegativeBinomial):
            # It has the same terms, and it is just a few large counts that it fits better.
            other = best.stepped_down("the Poisson family", stopping, family=Poisson())
            best = other if best.judged(other.losses).beat(best.judged(best.losses)) else best
        for form, fewer, foreseen in self._fewer_terms(intercepts):
            if best.problem.stepped_down or best.surely_loses_to(foreseen):
                other = best.stepped_down(form, stopping, choice=fewer)
                best = other if best.surely_loses_to(other.losses) else best
        return best

    def _fewer_terms(self, intercepts: Choice | None) -> Iterator[tuple[str, Choice, Losses]]:
        """With what is known of their losses without a further fit."""
        if self._first:
            yield "the terms that it started from", *self._first
        if intercepts:
            means = Losses.of_task_means(self._problem.family, self._problem.design)
            yield "intercepts alone", intercepts, means
