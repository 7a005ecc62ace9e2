"""lme4, GPBoost and LightGBM on a split. Each returns its held-out predictions and its seconds."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

_LME4 = """
suppressMessages(library(lme4))
rows <- read.csv("rows.csv", stringsAsFactors = TRUE)
training <- rows[rows$held_out == "False", ]
seconds <- system.time(model <- {call})[["elapsed"]]
found <- predict(model, rows[rows$held_out == "True", ], type = "response", allow.new.levels = TRUE)
cat(seconds, found)
"""


def has_lme4():
    command = ["Rscript", "-e", "library(lme4)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def lme4(split):
    """A random intercept for every group, on standardised numbers."""
    X = _standardised(split)
    terms = [f"(1 | {name})" if name in split.groups else name for name in X]
    formula = f"y ~ {' + '.join(terms)}"
    call = f"lmer({formula}, training, control = lmerControl(calc.derivs = FALSE))"
    if split.family != "gaussian":
        control = "glmerControl('bobyqa', calc.derivs = FALSE)"
        call = f"glmer({formula}, training, {split.family}, control = {control})"
    with tempfile.TemporaryDirectory() as folder:
        X.assign(y=split.y, held_out=split.held_out).to_csv(Path(folder, "rows.csv"), index=False)
        command = ["Rscript", "-e", _LME4.format(call=call)]
        printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    seconds, *predictions = map(float, printed.stdout.split())
    return np.array(predictions), seconds


def gpboost_intercepts(groups, y, X=None, likelihood="gaussian"):
    """The fitted model of a random intercept for each column of integer `groups`."""
    import gpboost

    model = gpboost.GPModel(group_data=groups, likelihood=likelihood)
    ones = np.ones((len(y), 1))
    model.fit(y=y, X=ones if X is None else np.hstack([ones, X]))
    return model


def gpboost_seconds(split):
    X = _standardised(split)[~split.held_out]
    groups = np.column_stack([pd.factorize(X[name])[0] for name in split.groups])
    design = pd.get_dummies(X.drop(columns=split.groups), drop_first=True).to_numpy(float)
    start = time.perf_counter()
    gpboost_intercepts(groups, split.training[1], design)
    return time.perf_counter() - start


def lightgbm(split):
    """Ids are categories. The leaves and rounds are chosen on 15% of the training rows."""
    import lightgbm as lgb

    text = [
        name for name in split.X if name in split.groups or split.X[name].dtype.kind not in "fi"
    ]
    X = split.X.astype(dict.fromkeys(text, "category"))
    training, y = X[~split.held_out], split.y[~split.held_out]
    objective = {"gaussian": "l2", "binomial": "binary", "poisson": "poisson"}[split.family]
    tuning, start, trials = np.random.default_rng(1).random(len(y)) < 0.15, time.perf_counter(), []
    for leaves in (4, 31):
        settings = {
            "objective": objective,
            "learning_rate": 0.05,
            "num_leaves": leaves,
            "verbose": -1,
        }
        rest = lgb.Dataset(training[~tuning], y[~tuning])
        held = [lgb.Dataset(training[tuning], y[tuning], reference=rest)]
        trial = lgb.train(
            settings, rest, 3000, held, callbacks=[lgb.early_stopping(50, verbose=False)]
        )
        trials.append((min(trial.best_score["valid_0"].values()), trial.best_iteration, settings))
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    model = lgb.train(settings, lgb.Dataset(training, y), rounds)
    seconds = time.perf_counter() - start
    return model.predict(X[split.held_out]), seconds


def _standardised(split):
    X = split.X.copy()
    for name in X.columns.difference(split.groups):
        if X[name].dtype.kind in "fi":
            X[name] = (X[name] - X[name].mean()) / X[name].std()
    return X
