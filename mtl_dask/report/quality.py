"""The sections on how well the model predicts."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from mtl_dask.metrics.scores import LOSSES, Scores
from mtl_dask.metrics.tally import deviance_family
from mtl_dask.model import Model
from mtl_dask.report import figures
from mtl_dask.report.section import METRIC_NAMES, Best, Section, counted, written

WORST_TASKS = 10
#: A task is judged on ten rows or more, or on five if most have fewer than ten.
ENOUGH_ROWS, FEWEST_ROWS = 10, 5
_LOSS_NAMES = {
    "deviance": "deviance",
    "squared_error": "squared error",
    "log_loss": "log-loss",
    "error": "error rate",
}


def quality_sections(model: Model, scores: Mapping[str, Scores], period: str) -> Iterator[Section]:
    """The first scores are the model's own."""
    if not scores:
        yield Section("Accuracy", "No rows were held out, so the model has not been scored.")
        return
    own, *others = scores.values()
    # A task of one class has no AUC.
    ranked = model.classes is not None and own.per_task["auc"].notna().mean() >= 0.5
    metric = "rmse" if model.classes is None else "auc" if ranked else "accuracy"
    if all("deviance" in each.overall for each in scores.values()):
        metric = "deviance"
    yield _comparison(scores, period)
    if len(own.per_task) > 1:
        if others:
            yield _gains(model, scores, metric)
        yield from _worst_tasks(scores, metric)
    yield _fit(model, own)


def supported_metrics(scores: Scores) -> dict[str, float]:
    """Without those that are undefined, or that rest on too few rows of each task."""
    metrics = {name: value for name, value in scores.overall.items() if np.isfinite(value)}
    # A task's mean of a few rows fits them so well that any model seems to explain nothing.
    if scores.rows < FEWEST_ROWS * len(scores.per_task):
        metrics.pop("explained_variance", None)
    return metrics


def _comparison(scores: Mapping[str, Scores], period: str) -> Section:
    (name, own), *others = scores.items()
    rows = []
    for metric in supported_metrics(own):
        values = {label: each.overall.get(metric, np.nan) for label, each in scores.items()}
        best = pd.Series(values).agg("min" if metric in LOSSES else "max") if others else None
        marked = {label: Best(v) if v == best else v for label, v in values.items()}
        rows.append({"Metric": METRIC_NAMES[metric], **marked})
    text = [f"Scored on {counted(own.rows, 'row')} of {counted(len(own.per_task), 'task')}."]
    if period:
        text.append(f"They are the latest, of {written(period)}, predicted from the earlier rows.")
    for label, other in others:
        if own.is_paired_with(other):
            gap = own.minus(other)
            clear = abs(gap.mean) > 2 * gap.standard_error
            text.append(
                f"The {_LOSS_NAMES[gap.loss]} of {name} is {written(abs(gap.mean))} ± "
                f"{_rounded(gap.standard_error)} {'above' if gap.mean > 0 else 'below'} that of "
                f"{label}{'' if clear else ', which is within noise'}."
            )
    if bounds := {METRIC_NAMES[m]: bound for m, bound in own.error_bounds.items() if bound > 0}:
        within = ", ".join(f"{metric} ± {bound:.1g}" for metric, bound in bounds.items())
        text.append(f"Ranking metrics come from binned scores, at worst: {within}.")
    return Section("Accuracy", " ".join(text), rows)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 10 <= value < 1e12 else f"{value:.2g}"


def _gains(model: Model, scores: Mapping[str, Scores], metric: str) -> Section:
    (_, own), *others = scores.items()
    ours, gains = own.per_task[metric], {}
    for name, other in others:
        theirs = other.per_task[metric].reindex(ours.index)
        # Of the overall error: a task with one row can have an error near zero by chance.
        gains[name] = 100 * (ours - theirs) / (-other.overall[metric] if metric in LOSSES else 1)
    rows, x_label = own.per_task["rows"], "Scored rows of the task"
    if "task_rows" in model.details:
        rows = pd.Series(model.details["task_rows"], model.tasks).reindex(ours.index, fill_value=0)
        x_label = "Training rows of the task"
    y_label = (
        f"{METRIC_NAMES[metric]} lower by, % of overall"
        if metric in LOSSES
        else f"{METRIC_NAMES[metric]} higher by, points"
    )
    *first, last = (f"{name} in {(gain > 0).sum():,}" for name, gain in gains.items())
    shares = f"{', '.join(first)}{' and ' * bool(first)}{last} of {ours.notna().sum():,} tasks"
    if np.quantile(rows, 0.95) < 2 * np.quantile(rows, 0.05):
        text = f"The model beats {shares}. The outermost bars include all beyond them."
        return Section("Gain by task", text, figure=figures.gain_spread(gains, y_label))
    dots = "Each dot is a task"
    if len(ours) > figures.MOST_DOTS:
        dots += ", of a sample without the extremes"
    text = f"The model beats {shares}. {dots}; the line is the mean of tasks of similar size."
    return Section("Gain by task size", text, figure=figures.gains(rows, gains, x_label, y_label))


def _worst_tasks(scores: Mapping[str, Scores], metric: str) -> Iterator[Section]:
    per_task = next(iter(scores.values())).per_task
    fewest = ENOUGH_ROWS if per_task["rows"].median() >= ENOUGH_ROWS else FEWEST_ROWS
    enough = per_task[(per_task["rows"] >= fewest) & per_task[metric].notna()]
    if len(enough) < 2:
        return
    worst = enough.sort_values(metric, ascending=metric not in LOSSES, kind="stable")[:WORST_TASKS]
    columns = {"Task": worst.index.astype(str), "Rows": worst["rows"]}
    for name, each in scores.items():
        columns[f"{METRIC_NAMES[metric]}, {name}"] = each.per_task[metric].reindex(worst.index)
    text = (
        f"By {METRIC_NAMES[metric]}, among the {len(enough):,} with at least {fewest} scored rows."
    )
    yield Section("Worst tasks", text, pd.DataFrame(columns))


def _fit(model: Model, scores: Scores) -> Section:
    sample = scores.sample
    rows = f" From a sample of {len(sample):,} rows." * (len(sample) < scores.rows)
    if family := deviance_family(model):
        text = (
            "Each point on the left is a tenth of the rows, and on the dashed line their mean is "
            "as predicted. Deviance residuals put small and large predictions on one scale."
        )
        y, mean = sample["observed"].to_numpy(), sample["predicted"].to_numpy()
        residual = np.sign(y - mean) * np.sqrt(np.maximum(family.deviance(y, mean), 0))
        return Section("Residuals", text + rows, figure=figures.means(sample, residual))
    if model.classes is None:
        text = "Where the model suits the data, the line of mean residuals stays near zero."
        return Section("Residuals", text + rows, figure=figures.residuals(sample))
    calibrated, binary = model.calibration is not None, len(model.classes) == 2
    text = "Each point is a tenth of the rows"
    text += (
        f"; positive is the class {written(str(model.classes[1]))}."
        if binary
        else ", by their likeliest class."
    )
    text += " On the dashed line, probabilities can be taken as they are." * calibrated
    figure = figures.calibration(sample, calibrated, "positive" if binary else "correct")
    return Section("Calibration", text + rows, figure=figure)
