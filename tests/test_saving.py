"""Saved models come back whole, and damage or misuse is named."""

import json

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskPSVC, MultiTaskPSVR, load
from mtl_dask.errors import SettingsError, StorageError
from tests.oracles import make_tasks


@pytest.fixture
def rows():
    X, y, task = make_tasks(0)
    return pd.DataFrame(X, columns=list("abcé")).assign(shop=[f"0{t}" for t in task]), y


@pytest.fixture
def saved(rows, tmp_path):
    MultiTaskPSVR("shop").fit(*rows).save(tmp_path)
    return tmp_path


def test_round_trip(rows, tmp_path):
    X, y = rows
    model = MultiTaskPSVC("shop", class_weight={0: 2.0}).fit(X, np.digitize(y, [-1, 1]))
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert (loaded.nu_, loaded.lam_) == (model.nu_, model.lam_)
    for name in ("tasks_", "classes_", "coef_", "intercept_", "shared_coef_", "feature_names_in_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))


def test_saving_again_replaces_the_model(rows, saved):
    MultiTaskPSVR("shop", nu=3, lam=5).fit(*rows).save(saved)
    assert load(saved).nu_ == 3
    assert sorted(path.suffix for path in saved.iterdir()) == [".json", ".npz"]


@pytest.mark.parametrize("name", ["notes.txt", "model.json"])
def test_other_files_are_never_overwritten(rows, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for place in (tmp_path, tmp_path / name):
        with pytest.raises(StorageError, match=name):
            MultiTaskPSVR("shop").fit(*rows).save(place)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_damaged_and_missing_arrays(saved):
    (arrays,) = saved.glob("*.npz")
    arrays.write_bytes(arrays.read_bytes()[:-1])
    with pytest.raises(StorageError, match=f"{arrays.name} is damaged"):
        load(saved)
    arrays.unlink()
    with pytest.raises(StorageError, match=f"{arrays.name} is missing"):
        load(saved)


def test_a_later_format_asks_for_an_upgrade(saved):
    header = saved / "model.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(StorageError, match=r"format 99.*upgrade"):
        load(saved)


def test_a_loaded_model_does_not_silently_restart_partial_fit(rows, saved):
    with pytest.raises(SettingsError, match="partial_fit"):
        load(saved).partial_fit(*rows)
