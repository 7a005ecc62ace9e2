"""From rows and an estimator's parameters to its terms, chosen or taken over, and their fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtl_dask.core import progress
from mtl_dask.core.labels import LabelCodes, require_two_classes
from mtl_dask.core.matrices import dense
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.estimators.grouping import (
    chains_of,
    design_of,
    group_names,
    level_codes,
    require_useful_groups,
)
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.term_settings import TermSettings
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.fitting import encoded
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.model import Model
from mtl_dask.model.families import Binomial, Family, Multinomial
from mtl_dask.model.terms import NOISE
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.candidates import Candidates
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.selection.sampling import Sample, draw_sample
from mtl_dask.selection.screening import Residuals, working_residuals
from mtl_dask.selection.terms import Choice, TermSearch
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.fit import fit
from mtl_dask.solvers.mixed.forecasts import with_forecasts
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.reweighting import Targets
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.stopping import CHOSEN, NAMED, TRIAL, Stopping
from mtl_dask.solvers.mixed.targets import regression_statistics
from mtl_dask.solvers.mixed.terms import Terms

#: Terms are chosen on at most so many rows, and so many values of their features.
SAMPLE_ROWS, SAMPLE_VALUES = 200_000, 4_000_000
#: Up to this many bytes, tasks keep the products of shared-only features for themselves.
UNPOOLED_BYTES = 2**25


@dataclass(frozen=True)
class MixedProblem:
    """Terms, and the rows that they are to be fitted to."""

    settings: TermSettings
    family: Family
    choice: Choice
    #: Without the basis's columns.
    design: Design
    classes: np.ndarray | None = None
    start: Start | None = None
    #: The number of tasks, where the rows are few enough for it to be known.
    tasks: int = 0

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
            periods=settings.periods,
        )

    @property
    def learns_noise(self) -> bool:
        given = self.settings.parameters
        wanted = given["noise"] == "task" and given["shrinkage"] and not given["variances"]
        return bool(wanted)

    def solve(self, statistics: Statistics | None) -> Solution:
        """Rows that are in memory already have no use for their statistics."""
        design = self.expanded()
        if statistics and not design.labels:
            design = replace(design, statistics=regression_statistics(statistics, None))
        solution = self.fit(design, CHOSEN if self.settings.chooses else NAMED)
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


def pose(
    source: Source,
    encoder: Encoder,
    parameters: Mapping[str, Any],
    family: Family | None,
    earlier: Model | None,
) -> MixedProblem:
    """With no family, y holds classes."""
    groups = group_names(encoder)
    settings = TermSettings(
        encoder, groups, groups[encoder.schema.task is None :], groups, parameters
    )
    needs_no_sample = family is not None and family.link == "identity" and not settings.needs_sample
    if earlier and not (needs_no_sample and len(chains_of(earlier)) == 1):
        rows = encoded(source, encoder)
        if family and not earlier.drifts:
            return _taken_over(earlier, settings, rows)
        sample = draw_sample(rows, groups, 2, classes=family is None)
        if family or np.array_equal(sample.classes, earlier.classes):  # type: ignore[arg-type]
            return _taken_over(earlier, _with_periods(settings, sample), rows)
    if family and needs_no_sample:
        design = design_of(encoded(source, encoder), groups)
        search = _search(settings, design, np.empty((0, len(encoder.names))), {})
        settings = replace(settings, nested=design.chains[0])
        return MixedProblem(settings, family, _required(search), design)

    rows = encoded(with_row_ids(source), encoder)
    sample = draw_sample(rows, groups, _sample_size(encoder), classes=family is None)
    classes = None
    if family is None:
        require_two_classes(classes := sample.classes)
        family = Binomial() if len(classes) == 2 else Multinomial()
    with progress.as_one("Choosing terms"):
        return _from_sample(_with_periods(settings, sample), rows, sample, family, classes)


def _with_periods(settings: TermSettings, sample: Sample) -> TermSettings:
    are_days = settings.encoder.time in settings.encoder.schema.dates
    return replace(settings, periods=Periods.of(sample.times, are_days))


def _sample_size(encoder: Encoder) -> int:
    return min(SAMPLE_ROWS, max(SAMPLE_VALUES // max(len(encoder.names), 1), 20_000))


def _targets(family: Family, classes: np.ndarray | None) -> Targets:
    return Targets(family, None if classes is None else LabelCodes("class", classes))


def _taken_over(earlier: Model, settings: TermSettings, rows: Source) -> MixedProblem:
    """Its terms and nesting, with its variances and coefficients to start from."""
    assert earlier.family is not None
    assert earlier.noise is not None
    basis, chains = (
        earlier.basis or Basis.of(len(earlier.encoder.names), (), ()),
        chains_of(earlier),
    )
    family, classes, outputs = earlier.family, earlier.classes, earlier.coefficients.slopes.shape[1]
    source = rows.map(_targets(family, classes))
    design = Design(source, settings.groups[0], chains, typical_target=np.ones(outputs))
    is_small = earlier.details["task_rows"].sum() <= _sample_size(settings.encoder)
    return MixedProblem(
        replace(settings, nested=chains[0]),
        family,
        Choice(basis, settings.terms_of(earlier, basis.width)),
        design,
        classes,
        Start(Predictor(design.task, earlier.tables, earlier.drifts, basis), earlier.noise.dispersion[0]),
        len(earlier.tables[chains[0][0]].labels) if is_small else 0,
    )


def _from_sample(
    settings: TermSettings, rows: Source, sample: Sample, family: Family, classes: np.ndarray | None
) -> MixedProblem:
    targets = _targets(family, classes)
    blocks = [targets(block) for block in sample.blocks]
    y, weight = np.concatenate([b.y for b in blocks]), np.concatenate([b.weights for b in blocks])
    whole = design_of(rows.map(targets), settings.groups, blocks)
    whole = replace(whole, typical_target=weight @ y / weight.sum())
    held = replace(whole, source=replace(sample, blocks=blocks).as_source(rows)).held()
    blocks = list(held.rows.blocks())
    X = np.concatenate([dense(block.X) for block in blocks], dtype=np.float64)
    periods = None
    if settings.periods:
        periods = settings.periods.training_codes(np.concatenate([b.columns[TIME] for b in blocks]))
    search = _search(settings, whole, X, level_codes(blocks, settings.groups), periods)
    problem = MixedProblem(
        replace(settings, nested=whole.chains[0]),
        family,
        _required(search),
        held,
        classes,
        tasks=len(held.labels.get(held.chains[0][0], ())),
    )

    def trial(choice: Choice) -> tuple[Solution, Residuals]:
        """Each leaves its predictor to the next fit."""
        nonlocal problem
        problem = replace(problem, choice=choice)
        solution = problem.fit(design := problem.expanded(), TRIAL)
        start = Start(replace(solution.predictor, basis=choice.basis), solution.dispersion[0])
        problem = replace(problem, family=solution.family, start=start)
        return solution, working_residuals(solution, design)

    if settings.chooses:
        choice = replace(search, is_sample=not sample.is_whole).run(trial)
        problem = replace(problem, choice=choice)
    return problem if sample.is_whole else replace(problem, design=whole, tasks=0)


def _search(
    settings: TermSettings,
    design: Design,
    X: np.ndarray,
    codes: Mapping[str, np.ndarray],
    periods: np.ndarray | None = None,
) -> TermSearch:
    """X, `codes` and `periods` are the sample's."""
    settings = replace(settings, nested=design.chains[0])
    candidates = Candidates(X, settings.sources, settings.numbers, codes, periods)
    for each in settings.required:
        if each.kind == "curve" and not candidates.can_bend(each.sources[0]):
            raise SettingsError(f"the term {each.label!r} needs at least three different values")
    terms = settings.base, settings.required, settings.allows
    return TermSearch(candidates, *terms, settings.nested, drifts=settings.drifts)


def _required(search: TermSearch) -> Choice:
    return search.choice(dict.fromkeys(search.required), {})
