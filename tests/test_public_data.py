"""The published and reference figures, by the reproduction's own protocols."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from benchmarks.reproduce import landmine, office, school
from benchmarks.reproduce.protocol import AS_PUBLISHED, DEFAULTS, Rows, Settings, percent
from mtl_dask import MultiTaskPSVR, datasets

pytestmark = pytest.mark.filterwarnings("ignore::mtl_dask.estimators.search.GridEdgeWarning")


@pytest.fixture(scope="module")
def settings(shared_data):
    return Settings(short=True, cache=shared_data / "originals")


@pytest.fixture(scope="module")
def school_splits(settings):
    return school.published_splits(settings.load(datasets.fetch_school))


@pytest.fixture(scope="module")
def landmine_auc(settings):
    rows = Rows.of(settings.load(datasets.fetch_landmine))

    def mean(method, count, seeds):
        splits = (landmine.split(rows, count, seed) for seed in range(seeds))
        model = landmine.UNTUNED[method]
        return np.mean([percent(model.fit(s.train.data), s.test, landmine.METRIC) for s in splits])

    return mean


def test_the_papers_model_on_the_first_school_split(school_splits):
    train, test = school_splits[0]
    model = MultiTaskPSVR(nu=0.25, lam=512, **AS_PUBLISHED).fit(train.data)
    assert percent(model, test, school.METRIC) == pytest.approx(28.6333, abs=5e-5)


@pytest.mark.parametrize(
    ("method", "least", "most"),
    [
        ("MTPSVR", 27.63, 28.23),
        ("PSVR", 24.83, 25.43),
        ("Aggregate", 23.19, 23.79),
        (DEFAULTS, 28.25, 100),
    ],
)
def test_school(settings, school_splits, method, least, most):
    fit = school.METHODS[method]
    scores = [percent(fit(settings, train), test, school.METRIC) for train, test in school_splits]
    assert least <= np.mean(scores) <= most


def test_the_default_full_covariance_on_school(school_splits):
    model = MultiTaskPSVR(covariance="full")
    scores = [percent(model.fit(train.data), test, school.METRIC) for train, test in school_splits]
    assert np.mean(scores) >= 28.5


@pytest.mark.parametrize(("rows", "target"), [(20, 70), (160, 75)])
def test_defaults_on_landmine(landmine_auc, rows, target):
    # A mean over ten seeds still varies by about half a point.
    assert landmine_auc(DEFAULTS, rows, seeds=40) >= target


@pytest.mark.parametrize(("rows", "tuned"), [(20, 70.7), (80, 74.8), (160, 75.4)])
def test_balanced_defaults_on_landmine(landmine_auc, rows, tuned):
    assert landmine_auc("Balanced, untuned", rows, seeds=10) >= tuned - 2


def test_office_caltech_reaches_the_reference_map(settings):
    rows, seeds = Rows.of(settings.load(datasets.fetch_office_caltech)), 3
    maps = {"MTPSVM": [], "Pooling PSVM": []}
    for parts in (office.split(rows, seed) for seed in range(seeds)):
        assert parts.train.X.shape == (373, 2400)
        for name, values in maps.items():
            scores = office.proximal(name, parts).decision_function(parts.test.data)
            values.append(office.precisions(scores, parts.test).mean())
    truth, task = parts.test.y[:, None] == np.arange(1, 11), parts.test.task
    by_domain = [average_precision_score(truth[task == t], scores[task == t]) for t in range(4)]
    assert values[-1] == pytest.approx(100 * np.mean(by_domain))
    # Two standard errors of a mean over so few draws.
    assert np.mean(maps["MTPSVM"]) == pytest.approx(72.90, abs=2 * 1.33 / np.sqrt(seeds))
    assert np.mean(maps["MTPSVM"]) > np.mean(maps["Pooling PSVM"]) + 1.5
