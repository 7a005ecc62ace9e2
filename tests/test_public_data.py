"""The published and reference figures on School and Landmine."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from mtl_dask import MultiTaskPSVC, MultiTaskPSVR


def school_explained_variance(model, folder, splits):
    data, test_rows = pd.read_csv(folder / "school.csv"), pd.read_csv(folder / "school_splits.csv")
    X, scores = data.drop(columns="score"), []
    for split in splits:
        held_out = test_rows[f"test_{split}"] == 1
        test = data[held_out]
        errors = test.score - model.fit(X[~held_out], data.score[~held_out]).predict(X[held_out])
        within = test.score - test.groupby("school").score.transform("mean")
        scores.append(100 * (1 - (errors**2).sum() / (within**2).sum()))
    return np.mean(scores)


def landmine_auc(model, folder, rows, seeds):
    data, aucs = pd.read_csv(folder / "landmine.csv"), []
    X = data.drop(columns="mine")
    for seed in range(seeds):
        rank = pd.Series(np.random.default_rng(seed).random(len(data))).groupby(data.field).rank()
        train, test = rank <= rows, (rank > rows) & (rank % 2 == 0)
        scores = model.fit(X[train], data.mine[train]).decision_function(X[test])
        fields, mines = data.field[test].to_numpy(), data.mine[test].to_numpy() == 1
        for field in np.unique(fields[mines]):
            ranks, mine = rankdata(scores[fields == field]), mines[fields == field]
            aucs.append((ranks[mine].mean() - (mine.sum() + 1) / 2) / (~mine).sum())
    return 100 * np.mean(aucs)


def test_the_papers_model_on_the_first_school_split(shared_data):
    model = MultiTaskPSVR("school", nu=0.25, lam=512, standardize=False, intercept="penalized")
    assert school_explained_variance(model, shared_data, [1]) == pytest.approx(28.6333, abs=5e-5)


def test_defaults_on_school(shared_data):
    assert school_explained_variance(MultiTaskPSVR("school"), shared_data, range(1, 11)) >= 28.25


@pytest.mark.parametrize(("rows", "target"), [(20, 70), (160, 75)])
def test_defaults_on_landmine(shared_data, rows, target):
    # A mean over ten seeds still varies by about half a point.
    assert landmine_auc(MultiTaskPSVC("field"), shared_data, rows, seeds=40) >= target


@pytest.mark.parametrize(("rows", "tuned"), [(20, 70.7), (80, 74.8), (160, 75.4)])
def test_balanced_defaults_on_landmine(shared_data, rows, tuned):
    model = MultiTaskPSVC("field", class_weight="balanced")
    assert landmine_auc(model, shared_data, rows, seeds=10) >= tuned - 2
