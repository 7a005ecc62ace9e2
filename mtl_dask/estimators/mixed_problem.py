"""An estimator's terms, and the rows that they are to be fitted to."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_dask.estimators.grouping import require_useful_groups
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.term_settings import TermSettings
from mtl_dask.model.families import Family
from mtl_dask.model.terms import NOISE
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.terms import Choice
from mtl_dask.solvers.mixed.closures import Closures
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.fit import fit
from mtl_dask.solvers.mixed.forecasts import with_forecasts
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.stopping import CHOSEN, NAMED, Stopping
from mtl_dask.solvers.mixed.targets import regression_statistics
from mtl_dask.solvers.mixed.terms import Terms

#: Up to this many bytes, tasks keep the products of shared-only features for themselves.
UNPOOLED_BYTES = 2**25
#: The simpler form in which no wild task is weighed down.
EQUAL_WEIGHTS = "equal weights for all tasks"


@dataclass(frozen=True)
class MixedProblem:
    settings: TermSettings
    family: Family
    choice: Choice
    #: Without the basis's columns.
    design: Design
    classes: np.ndarray | None = None
    start: Start | None = None
    #: The number of tasks, where the rows are few enough for it to be known.
    tasks: int = 0
    #: Their rows have no weight in the design.
    closures: Closures | None = None
    #: The simpler forms that proved clearly better than the one that was chosen.
    stepped_down: tuple[str, ...] = ()
    #: Where the sample had all the rows, and checking the terms has fitted them already.
    solution: Solution | None = None

    @property
    def drifts(self) -> bool:
        return any(term.drift for term in self.choice.terms)

    @property
    def one_pass(self) -> OnePass | None:
        """For a Gaussian model whose groups all hold whole tasks, and whose levels stay."""
        basis, (chain, *crossed) = self.choice.basis, self.design.chains
        if self.family.link != "identity" or crossed or basis.lattices or self.drifts:
            return None
        if chain[0] != self.design.task:
            return None
        layout = replace(self, design=replace(self.design, labels={})).terms.layout(chain)
        return OnePass(
            self.settings.encoder, layout=layout, basis=basis if basis.expansions else None
        )

    @property
    def terms(self) -> Terms:
        settings, parameters, basis = self.settings, self.settings.parameters, self.choice.basis
        given, is_gaussian = parameters["variances"] or {}, self.family.link == "identity"
        dispersion = given[NOISE] ** 2 if NOISE in given else None
        if given and not dispersion and self.family.least_dispersion:
            dispersion = self.family.least_dispersion
        unpooled, is_nested = Terms.unpooled, len(self.design.chains) == 1 and not basis.lattices
        if self.tasks and is_gaussian and is_nested and not self.design.labels:
            unpooled = max(unpooled, int(np.sqrt(UNPOOLED_BYTES / 4 / self.tasks)))
        return Terms(
            basis.width,
            (*settings.groups, *(lattice.name for lattice in basis.lattices)),
            settings.with_given_variances(self.choice.terms),
            shrinkage=parameters["shrinkage"],
            restricted=parameters["likelihood"] == "reml",
            task_noise=self.learns_noise,
            dispersion=dispersion,
            unpooled=unpooled,
            weighs_tasks=EQUAL_WEIGHTS not in self.stepped_down,
            periods=settings.periods,
        )

    @property
    def learns_noise(self) -> bool:
        given = self.settings.parameters
        wanted = given["noise"] == "task" and given["shrinkage"] and not given["variances"]
        return bool(wanted)

    @property
    def stopping(self) -> Stopping:
        return CHOSEN if self.settings.chooses else NAMED

    def solve(self, statistics: Statistics | None) -> Solution:
        """Rows that are in memory already have no use for their statistics."""
        design = self.expanded()
        if statistics and not design.labels:
            design = replace(design, statistics=regression_statistics(statistics, None))
        solution = self.solution or self.fit(design, self.stopping)
        named = [group.name for group in self.settings.encoder.groups if not group.is_category]
        require_useful_groups(solution, named, self.family.link == "identity")
        return with_forecasts(solution, design)

    def expanded(self) -> Design:
        design, basis = self.design, self.choice.basis
        chains = (*design.chains, *((lattice.name,) for lattice in basis.lattices))
        design = replace(design, source=basis.expanded(design.rows), chains=chains)
        return design.materialised()

    def fit(self, design: Design, stopping: Stopping) -> Solution:
        signs = self.settings.signs
        return fit(self.terms, design, self.family, signs, stopping=stopping, start=self.start)
