"""mtl-dask fit"""

from typing import Annotated, Any

import typer

from mtl_dask.cli.common import Scheduler, names, prepare_kernels
from mtl_dask.cli.reading import with_reading_flags
from mtl_dask.cli.run import run_and_print
from mtl_dask.errors import SettingsError
from mtl_dask.pipeline.config.model_types import MODEL_TYPES


def _flag(metavar: str, text: str, panel: str = "Columns", *spellings: str) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=text, rich_help_panel=panel)


_TYPES = f"{', '.join(MODEL_TYPES)}. Default: classifier for text or booleans, else regressor."
_OTHERS = "Any other parameter, such as curves=false; repeat for more."
_PROXIMAL = "These select a proximal model"
_TASK = "Each row's task. Needed for a table. Repeat it for a combination of columns."
_GROUP = "A further grouping of the rows, or A,B for a combination; repeat for more."
_FAMILY = "gaussian (default), poisson, negative_binomial, tweedie, gamma, binomial, multinomial."


@with_reading_flags
def fit(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Files, folders, globs, zarr or a store.")
    ],
    out: Annotated[str, typer.Option(metavar="MODEL", help="The folder to save the model in.")],
    task: Annotated[list[str] | None, _flag("COL", _TASK)] = None,
    target: Annotated[str | None, _flag("COL", "What to predict. Needed for a table.")] = None,
    group: Annotated[list[str] | None, _flag("COL", _GROUP)] = None,
    features: Annotated[str | None, _flag("A,B", "Default: all the other columns.")] = None,
    drop: Annotated[str | None, _flag("A,B", "Columns that are no features.")] = None,
    categorical: Annotated[str | None, _flag("A,B", "Numbers that are only names.")] = None,
    derive: Annotated[list[str] | None, _flag("NAME=SQL", "A further column; repeatable.")] = None,
    time: Annotated[
        str | None, _flag("COL", "Levels drift along it; scores are of the end.")
    ] = None,
    weight: Annotated[str | None, _flag("COL", "The sample weights.")] = None,
    offset: Annotated[str | None, _flag("COL", "A known part of each prediction.")] = None,
    model: Annotated[str | None, _flag("TYPE", _TYPES, "Model")] = None,
    family: Annotated[str | None, _flag("NAME", _FAMILY, "Model")] = None,
    nu: Annotated[float | None, _flag("NUMBER", "The weight of the errors.", _PROXIMAL)] = None,
    lam: Annotated[float | None, _flag("NUMBER", "The pull to the shared one.", _PROXIMAL)] = None,
    class_weight: Annotated[str | None, _flag("balanced", "Weigh them alike.", _PROXIMAL)] = None,
    settings: Annotated[list[str] | None, _flag("NAME=VALUE", _OTHERS, "Model", "--set")] = None,
    holdout: Annotated[
        float, typer.Option(metavar="SHARE", help="The rows to score on; 0 for no scores.")
    ] = 0.2,
    report: Annotated[
        str | None, typer.Option(metavar="PATH.html", help="Write a report on the model.")
    ] = None,
    scheduler: Scheduler = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Fit a model on all rows, save it, and print held-out scores."""
    prepare_kernels()
    from mtl_dask.pipeline.loading import build_pipeline

    columns: dict[str, Any] = {"target": names(target), "features": names(features), "time": time}
    columns["task"] = task[0] if task and len(task) == 1 else task
    steps: dict[str, Any] = {"drop": names(drop), "categorical": names(categorical)}
    steps["derive"] = dict(_assignment("--derive", text) for text in derive) if derive else None
    parameters: dict[str, Any] = {"type": model, "nu": nu, "lam": lam, "class_weight": class_weight}
    parameters |= {"family": family, "groups": [*map(_group, group)] if group else None}
    fields = {
        "name": "fit",
        # Raw files often have rows with no outcome yet, and whoever typed this sees their count.
        "data": {"source": data, "incomplete": "skip"} | _given(columns) | reading,
        "features": _given(steps | {"weight": weight, "offset": offset}),
        "model": _given(parameters) | dict(map(_setting, settings or ())),
        "holdout": holdout,
        "out": out,
        "report": report or False,
    }
    run_and_print(build_pipeline(fields), scheduler)


def _group(text: str) -> str | list[str]:
    columns = list(names(text) or ())
    return columns[0] if len(columns) == 1 else columns


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _setting(text: str) -> tuple[str, Any]:
    from mtl_dask.pipeline.loading import parse_yaml

    name, value = _assignment("--set", text)
    return name, parse_yaml(value, f"--set {name}")


def _assignment(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"{flag} takes NAME=VALUE, not {text!r}")
    return name.strip(), value
