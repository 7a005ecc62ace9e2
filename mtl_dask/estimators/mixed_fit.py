"""From rows and an estimator's parameters to its terms, chosen or taken over."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mtl_dask.core import progress
from mtl_dask.core.labels import LabelCodes, require_two_classes
from mtl_dask.core.matrices import dense
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.estimators.grouping import (
    chains_of,
    design_of,
    group_names,
    level_codes,
)
from mtl_dask.estimators.mixed_problem import MixedProblem
from mtl_dask.estimators.term_settings import TermSettings
from mtl_dask.estimators.trials import Trials
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.fitting import encoded
from mtl_dask.features.periods import TIME, Periods
from mtl_dask.model import Model
from mtl_dask.model.families import Binomial, Family, Multinomial
from mtl_dask.selection.candidates import Candidates
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.selection.sampling import Sample, draw_sample
from mtl_dask.selection.terms import Choice, TermSearch
from mtl_dask.solvers.mixed.closures import Closures
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.iteration import Start
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.responses import Targets
from mtl_dask.solvers.mixed.stopping import TRIAL
from mtl_dask.solvers.mixed.terms import SHARED

#: Terms are chosen on at most so many rows, and so many values of their features.
SAMPLE_ROWS, SAMPLE_VALUES = 200_000, 4_000_000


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
        if family and not earlier.drifts and not settings.may_close(family):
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


def _targets(family: Family, rows: Source, classes: np.ndarray | None) -> Targets:
    return Targets(family, rows.schema, None if classes is None else LabelCodes("class", classes))


def _closures(settings: TermSettings, family: Family, rows: Source) -> Closures | None:
    if settings.periods is None or not settings.may_close(family):
        return None
    return Closures.of(rows, settings.groups[0], settings.periods, settings.cycle_days)


def _taken_over(earlier: Model, settings: TermSettings, rows: Source) -> MixedProblem:
    """Its terms and nesting, with its variances and coefficients to start from."""
    assert earlier.family is not None
    assert earlier.noise is not None
    assert earlier.centre is not None
    basis = earlier.basis or Basis.of(len(earlier.encoder.names), (), ())
    family, chains = earlier.family, chains_of(earlier)
    source = rows.map(_targets(family, rows, earlier.classes))
    if closures := _closures(settings, family, source):
        source = source.map(closures.left_out)
    typical = family.mean(earlier.tables[SHARED].scores(earlier.centre[None], np.zeros(1, int)))
    design = Design(source, settings.groups[0], chains, typical_target=typical[0])
    predictor = Predictor(design.task, earlier.tables, earlier.drifts, basis)
    is_small = earlier.details["task_rows"].sum() <= _sample_size(settings.encoder)
    return MixedProblem(
        replace(settings, nested=chains[0]),
        family,
        Choice(basis, settings.terms_of(earlier, basis.width)),
        design,
        earlier.classes,
        Start(predictor, earlier.noise.dispersion[0]),
        len(earlier.tables[chains[0][0]].labels) if is_small else 0,
        closures,
        tuple(earlier.details.get("stepped_down", ())),
    )


def _from_sample(
    settings: TermSettings, rows: Source, sample: Sample, family: Family, classes: np.ndarray | None
) -> MixedProblem:
    targets = _targets(family, rows, classes)
    rows, sampled = rows.map(targets), sample.as_source(rows).map(targets)
    if closures := _closures(settings, family, sampled if sample.is_whole else rows):
        rows, sampled = rows.map(closures.left_out), sampled.map(closures.left_out)
    whole = design_of(rows, settings.groups, sample.blocks)
    held = replace(whole, source=sampled).held()
    blocks = list(held.rows.blocks())
    require_rows(len(blocks))
    y, weight = np.concatenate([b.y for b in blocks]), np.concatenate([b.weights for b in blocks])
    typical = weight @ y / weight.sum()
    X = np.concatenate([dense(block.X) for block in blocks], dtype=np.float64)
    periods = None
    if settings.periods:
        periods = settings.periods.training_codes(np.concatenate([b.columns[TIME] for b in blocks]))
    search = _search(settings, whole, X, level_codes(blocks, settings.groups), periods)
    search = replace(search, is_sample=not sample.is_whole, outputs=len(typical))
    problem = MixedProblem(
        replace(settings, nested=whole.chains[0]),
        family,
        _required(search),
        replace(held, typical_target=typical),
        classes,
        tasks=len(held.labels.get(held.chains[0][0], ())),
        closures=closures,
    )
    # On all of the rows, the check's own fit is the final one, and so comes at little cost.
    if settings.chooses or (problem.learns_noise and sample.is_whole):
        problem = _chosen_and_checked(problem, search)
    if sample.is_whole:
        return problem
    return replace(problem, design=replace(whole, typical_target=typical), tasks=0)


def _chosen_and_checked(problem: MixedProblem, search: TermSearch) -> MixedProblem:
    settings, trials = problem.settings, Trials(problem)
    choice = search.run(trials.fit) if settings.chooses else problem.choice
    intercepts = None
    if settings.chooses and not settings.required and not settings.signs:
        terms = tuple(term for term in problem.choice.terms if term.group != SHARED)
        intercepts = replace(problem.choice, terms=terms)
    if search.is_sample:
        return trials.checked(choice, intercepts, TRIAL).continued
    best = trials.checked(choice, intercepts, problem.stopping)
    return replace(best.problem, solution=best.solution)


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
    return search.choice(dict.fromkeys(search.required, ()), {})
