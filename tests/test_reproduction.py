"""The short form of `make reproduce`, and the splits that keep test rows out of tuning."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from benchmarks.reproduce import landmine, synthetic
from benchmarks.reproduce.__main__ import STUDIES, main
from benchmarks.reproduce.protocol import Rows

#: The column that each study measures, and what any working method reaches in it.
FLOORS = {
    "landmine": ("AUC", 55),
    "office": ("AP", 25),
    "school": ("Explained variance", 20),
    "timing": ("Milliseconds", 0),
    "srbct": ("Accuracy", 0.7),
    "yeast": ("Accuracy", 0.7),
}


def check_page(path):
    text = path.read_text("utf-8")
    assert "| --- |" in text
    assert not re.search(r"\bnan\b", text)
    for image in re.findall(r"!\[.*\]\((.*)\)", text):
        assert imread(path.parent / image).std() > 0


@pytest.mark.parametrize("study", [name for name in STUDIES if name != "synthetic"])
def test_short_form(shared_data, tmp_path, study):
    cache = shared_data / "originals"
    assert main([study, "--short", "--out", str(tmp_path), "--cache", str(cache)]) == 0
    check_page(tmp_path / f"{study}.md")
    column, floor = FLOORS[study]
    assert (pd.read_csv(tmp_path / f"{study}.csv")[column] > floor).all()


def test_without_the_data_only_the_synthetic_study_runs(tmp_path, capsys):
    assert main(["--short", "--out", str(tmp_path), "--cache", str(tmp_path / "empty")]) == 0
    skipped = re.findall(r"(\w+): skipped, as \S+ is not in", capsys.readouterr().out)
    assert skipped == list(FLOORS)
    check_page(tmp_path / "synthetic.md")
    results = pd.read_csv(tmp_path / "synthetic.csv").query("Rows == 600")
    assert results.Features.all()
    assert results.groupby("method").Signs.mean().to_dict() == {"Dirty": 1, "Lasso": 1, "l1/l∞": 0}


def test_splits_share_no_row():
    task = np.repeat([0, 1, 2], [40, 51, 30])
    parts = landmine.split(Rows(np.arange(121)[:, None], task, task), 20, seed=3)
    assert sorted(np.vstack([rows.X for rows in parts]).ravel()) == list(range(121))
    assert [np.bincount(rows.task).tolist() for rows in parts] == [
        [20] * 3,
        [10, 16, 5],
        [10, 15, 5],
    ]


@pytest.mark.parametrize(("case", "common"), [("Overlap 0.9", 9), ("Overlap 0.3", 3)])
def test_synthetic_overlap(case, common):
    _, _, coef = synthetic.draw(50, *synthetic.CASES[case], seed=0)
    assert (coef != 0).sum(axis=1).tolist() == [10, 10]
    assert coef.all(axis=0).sum() == common
