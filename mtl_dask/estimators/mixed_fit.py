"""From encoded rows and an estimator's parameters to its terms, and their solution."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mtl_dask.core.labels import LabelCodes, require_two_classes
from mtl_dask.core.matrices import dense
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.estimators.grouping import design_of, group_names, level_codes, require_useful_groups
from mtl_dask.estimators.term_settings import TermSettings
from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.fitting import encoded
from mtl_dask.model.families import Binomial, Family, Multinomial
from mtl_dask.model.terms import NOISE
from mtl_dask.selection.candidates import Candidates
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.selection.sampling import Sample, draw_sample
from mtl_dask.selection.screening import Residuals, working_residuals
from mtl_dask.selection.terms import Choice, TermSearch
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.fit import fit
from mtl_dask.solvers.mixed.predictor import Predictor
from mtl_dask.solvers.mixed.reweighting import Targets
from mtl_dask.solvers.mixed.solution import Solution
from mtl_dask.solvers.mixed.terms import Terms

#: Terms are chosen on at most so many rows, and so many values of their features.
SAMPLE_ROWS, SAMPLE_VALUES = 200_000, 4_000_000
#: Factors on the tolerances: while terms are being chosen, and for the fit of the chosen ones.
TRIAL_LOOSENESS, CHOSEN_LOOSENESS = 1000.0, 20.0
#: Up to this many bytes, tasks keep the products of shared-only features for themselves.
UNPOOLED_BYTES = 2**25


class MixedFit(NamedTuple):
    solution: Solution
    basis: Basis
    classes: np.ndarray | None


def fit_mixed(
    source: Source, encoder: Encoder, parameters: Mapping[str, Any], family: Family | None
) -> MixedFit:
    """With no family, y holds classes."""
    groups, features = group_names(encoder), len(encoder.names)
    varying = groups[encoder.schema.task is None :]
    settings = TermSettings(encoder, groups, varying, groups, parameters)
    needs_sample = settings.chooses or any(each.kind != "slope" for each in settings.required)
    if family and family.link == "identity" and not needs_sample:
        design = design_of(encoded(source, encoder), groups)
        problem = _Problem(replace(settings, nested=design.chains[0]), family, design)
        return MixedFit(*problem.fit(np.empty((0, features)), {}, design), None)

    rows = encoded(with_row_ids(source), encoder)
    size = min(SAMPLE_ROWS, max(SAMPLE_VALUES // max(features, 1), 20_000))
    sample, classes = draw_sample(rows, size, classes=family is None), None
    if family is None:
        require_two_classes(classes := sample.classes)
        family = Binomial() if len(classes) == 2 else Multinomial()
    targets = Targets(family, None if classes is None else LabelCodes("class", classes))
    return MixedFit(*_fit_with_sample(settings, rows, sample, targets), classes)


def _fit_with_sample(
    settings: TermSettings, rows: Source, sample: Sample, targets: Targets
) -> tuple[Solution, Basis]:
    blocks = [targets(block) for block in sample.blocks]
    y, weight = (
        np.concatenate(each) for each in zip(*((b.y, b.weights) for b in blocks), strict=True)
    )
    whole = design_of(rows.map(targets), settings.groups, blocks)
    whole = replace(whole, typical_target=weight @ y / weight.sum())
    held = replace(whole, source=replace(sample, blocks=blocks).as_source(rows)).held()
    blocks = list(held.rows.blocks())
    X = np.concatenate([dense(block.X) for block in blocks], dtype=np.float64)
    problem = _Problem(
        replace(settings, nested=whole.chains[0]), targets.family, held, sample.is_whole
    )
    return problem.fit(X, level_codes(blocks, settings.groups), held if sample.is_whole else whole)


@dataclass
class _Problem:
    settings: TermSettings
    family: Family
    sample: Design
    sample_is_whole: bool = False
    #: What the last trial leaves to the next fit: its predictor, and the sampled tasks' noise.
    start: Predictor | None = None
    noise: np.ndarray | None = None

    def fit(
        self, X: np.ndarray, codes: Mapping[str, np.ndarray], design: Design
    ) -> tuple[Solution, Basis]:
        """X and `codes` are the sample's."""
        settings = self.settings
        candidates = Candidates(X, settings.sources, settings.numbers, codes)
        for each in settings.required:
            if each.kind == "curve" and not candidates.can_bend(each.sources[0]):
                raise SettingsError(
                    f"the term {each.label!r} needs at least three different values"
                )
        search = TermSearch(
            candidates, settings.base, settings.required, settings.allows, settings.nested
        )
        if settings.chooses:
            choice = search.run(self._trial)
        else:
            choice = search.choice(dict.fromkeys(settings.required), {})
        has_noise = settings.chooses and self.sample_is_whole
        design = replace(
            self._expanded(design, choice.basis), noise=self.noise if has_noise else None
        )
        solution = self._solve(
            choice, design, CHOSEN_LOOSENESS if settings.chooses else 1.0, has_noise
        )
        named = [group.name for group in settings.encoder.groups if not group.is_category]
        require_useful_groups(solution, named, self.family.link == "identity")
        return solution, choice.basis

    def _expanded(self, design: Design, basis: Basis) -> Design:
        schema = replace(design.rows.schema, numeric=basis.names(self.settings.encoder.names))
        chains = (*design.chains, *((lattice.name,) for lattice in basis.lattices))
        design = replace(design, source=design.rows.flat_map(basis.expand, schema), chains=chains)
        return design.materialised() if design.labels else design

    def _solve(self, choice: Choice, design: Design, looseness: float, has_noise: bool) -> Solution:
        settings, parameters = self.settings, self.settings.parameters
        given = parameters["variances"] or {}
        dispersion = given[NOISE] ** 2 if NOISE in given else None
        if given and not dispersion and self.family.least_dispersion:
            dispersion = self.family.least_dispersion
        unpooled, inner = Terms.unpooled, len(design.labels.get(design.chains[0][0], ()))
        if inner and not has_noise and len(design.chains) == 1 and self.family.link == "identity":
            unpooled = max(unpooled, int(np.sqrt(UNPOOLED_BYTES / 4 / inner)))
        terms = Terms(
            choice.basis.width,
            (*settings.groups, *(lattice.name for lattice in choice.basis.lattices)),
            settings.with_given_variances(choice.terms),
            shrinkage=parameters["shrinkage"],
            restricted=parameters["likelihood"] == "reml",
            task_noise=self._learns_noise and not (has_noise and self.family.link == "identity"),
            dispersion=dispersion,
            unpooled=unpooled,
        )
        return fit(
            terms, design, self.family, settings.signs, looseness=looseness, start=self.start
        )

    @property
    def _learns_noise(self) -> bool:
        parameters = self.settings.parameters
        wanted = (
            parameters["noise"] == "task"
            and parameters["shrinkage"]
            and not parameters["variances"]
        )
        return bool(wanted and self.family.has_dispersion)

    def _trial(self, choice: Choice) -> tuple[Solution, Residuals]:
        design = replace(self._expanded(self.sample, choice.basis), noise=self.noise)
        solution = self._solve(choice, design, TRIAL_LOOSENESS, has_noise=True)
        self.start = replace(solution.predictor, basis=choice.basis)
        residuals, noise = working_residuals(solution, design, self._learns_noise)
        self.noise = noise if self.family.link == "identity" else None
        return solution, residuals
