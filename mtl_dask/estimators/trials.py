"""Fits of a sample of the rows: to choose terms, and to check them beside simpler forms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mtl_dask.estimators.mixed_problem import MixedProblem
from mtl_dask.model.families import NegativeBinomial, Poisson
from mtl_dask.selection.checking import Losses
from mtl_dask.selection.screening import Residuals, working_residuals
from mtl_dask.selection.terms import Choice
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.stopping import TRIAL, Stopping


class Trial(NamedTuple):
    problem: MixedProblem
    #: With the basis's columns.
    design: Design
    solution: Solution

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

    def losses(self) -> Losses:
        return Losses.of_fit(self.solution, self.design)


class Trials:
    """Each sets out from the last."""

    def __init__(self, problem: MixedProblem) -> None:
        self._problem = problem
        self._first: tuple[MixedProblem, Losses] | None = None

    def fit(self, choice: Choice) -> tuple[Solution, Residuals]:
        trial = Trial.of(replace(self._problem, choice=choice), TRIAL)
        self._problem = trial.continued
        self._first = self._first or (self._problem, trial.losses())
        return trial.solution, working_residuals(trial.solution, trial.design)

    def checked(self, choice: Choice, least: Choice | None, stopping: Stopping) -> Trial:
        """The fit of these terms, or of a simpler form where that is clearly better.

        `least` has the groups' intercepts and no feature. None where some terms were named.
        """
        best = Trial.of(replace(self._problem, choice=choice), stopping)
        losses = best.losses()
        for form, changes in self._simpler_forms(best, least):
            is_foreseen = "choice" in changes and not best.problem.stepped_down
            if is_foreseen and not self._promise(changes["choice"], least).clearly_beat(losses):
                continue
            steps = (*best.problem.stepped_down, form)
            problem = replace(best.problem, start=None, stepped_down=steps, **changes)
            trial = Trial.of(problem, stopping)
            if (own := trial.losses()).clearly_beat(losses):
                best, losses = trial, own
        return best

    def _simpler_forms(self, chosen: Trial, least: Choice | None) -> Iterator[tuple[str, dict]]:
        if chosen.solution.precision is not None:
            yield "equal weights for all tasks", {"weighs_tasks": False}
        if isinstance(chosen.problem.family, NegativeBinomial):
            yield "the Poisson family's weights", {"family": Poisson()}
        if self._first:
            yield "its first terms", {"choice": self._first[0].choice}
        if least:
            yield "intercepts alone", {"choice": least}

    def _promise(self, choice: Choice, least: Choice | None) -> Losses:
        """What is known of other terms without a further fit."""
        if choice is least:
            return Losses.of_task_means(self._problem.family, self._problem.design)
        assert self._first is not None
        return self._first[1]
