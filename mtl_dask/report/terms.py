"""The sections on a mixed model's terms: where the variation lies, and the shape of each curve."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mtl_dask.model import Model
from mtl_dask.model.curves import Curve, curves
from mtl_dask.model.effects import Effects, parents
from mtl_dask.model.table import variation_summary, variation_table
from mtl_dask.report import figures
from mtl_dask.report.section import Bar, Section, counted, written

MOST_TERMS, MOST_CURVES, MOST_TASKS = 40, 8, 30
FEWEST_KNOTS_TO_CUT = 10
_SCALES = {"log": "the log of the mean", "logit": "the log-odds", "softmax": "the log-odds"}


def variation_sections(model: Model) -> Iterator[Section]:
    if not model.terms or not len(table := variation_table(model)):
        return
    rows = []
    for term in table.nlargest(MOST_TERMS, "share").sort_index().to_dict("records"):
        row: dict[str, Any] = {"Class": str(term["class"])} if "class" in term else {}
        row |= {"Group": term["group"], "Term": term["column"], "SD": term["sd"]}
        row |= {"SD in a row": term["effect_sd"], "Share, %": 100 * term["share"]}
        rows.append(row | {"": Bar(0, term["share"] / table["share"].max())})
    text = (
        f"{variation_summary(model)} SD is that of a term's coefficients, in the feature's own "
        "units; SD in a row is that of what the term adds to a typical row."
    )
    if model.drifts:
        text += " For a drift, SD is that of the step from one period to the next."
    if len(rows) < len(table):
        text += f" These are the largest {len(rows)} of {len(table):,} terms."
    yield Section("Where the variation lies", text, rows)


def curve_sections(model: Model) -> Iterator[Section]:
    """One for each of the features whose curves have the most effect."""
    shared = [(c, _effect(model, c, model.tables[""], np.zeros(1, int))[0]) for c in curves(model)]
    shared.sort(key=lambda pair: -np.ptp(pair[1], axis=1).max())
    scale = _SCALES.get(model.family.link if model.family else "", "the prediction")
    for curve, values in shared[:MOST_CURVES]:
        text = f"What its slope and curve add to {scale}. Beyond the ends, the bend is held."
        of_tasks = np.empty((0, len(curve.knots)))
        if model.classes is not None and len(values) > 1:
            colours = zip(model.classes, figures.CLASS_COLOURS, strict=False)
            text += f" {', '.join(f'{written(str(c))} is {colour}' for c, colour in colours)}."
        elif (deviations := _deviations(model, curve)).any():
            of_tasks = values + deviations
            text += f" Orange is shared, and blue is {counted(len(of_tasks), 'task')}."
        shown = _usual_knots(curve.knots)
        text += " Outlying values are left out." * (not shown.all())
        lines = values[:, shown], of_tasks[:, shown]
        figure = figures.curve(curve.knots[shown], *lines, f"Effect on {scale}")
        yield Section(
            f"Effect of {written(model.encoder.names[curve.feature])}", text, figure=figure
        )


def _usual_knots(knots: np.ndarray) -> np.ndarray:
    """The outermost knots are the extreme values, which would squeeze the rest of a plot."""
    if len(knots) < FEWEST_KNOTS_TO_CUT:
        return np.ones(len(knots), bool)
    span = knots[-2] - knots[1]
    return (knots >= knots[1] - span) & (knots <= knots[-2] + span)


def _deviations(model: Model, curve: Curve) -> np.ndarray:
    """(tasks, knots): from the shared effect, for a sample of the tasks."""
    tasks = np.random.default_rng(0).permutation(len(model.tasks))[:MOST_TASKS]
    found = _effect(model, curve, model.tables[model.task_group], tasks)
    for table, codes in parents(model.tables, model.task_group):
        found += _effect(model, curve, table, codes[tasks])
    return found[:, 0]


def _effect(model: Model, curve: Curve, table: Effects, codes: np.ndarray) -> np.ndarray:
    """(codes, outputs, knots): the curve, and the slope counted from the feature's mean."""
    assert model.centre is not None
    slope = table.coefficients.slopes[codes] @ (table.columns == curve.feature)
    return curve.values(table, codes) + slope[..., None] * (
        curve.knots - model.centre[curve.feature]
    )
