"""A saved model that was altered is refused, and one that is being replaced is still whole."""

import itertools
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from mtl_dask import MultiTaskPSVR, load
from mtl_dask.errors import StorageError
from mtl_dask.model.archive import copy_model
from mtl_dask.storage.folder import Folder

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1" / "regressor"


@pytest.fixture(scope="module")
def models():
    X = np.random.default_rng(0).normal(size=(30, 2))
    return [MultiTaskPSVR(nu=nu, lam=1).fit(X, X[:, 0]) for nu in (1, 2, 3)]


def edit(folder, path, change):
    header = json.loads((folder / "model.json").read_text())
    *above, last = path.split(".")
    holder = header
    for key in above:
        holder = holder[int(key) if key.isdigit() else key]
    holder[last] = change(holder[last])
    (folder / "model.json").write_text(json.dumps(header))


def test_any_edit_fails_the_checksum(models, tmp_path):
    models[0].save(tmp_path)
    edit(tmp_path, "model.parameters.nu", lambda nu: nu)
    assert load(tmp_path).nu == 1
    edit(tmp_path, "model.parameters.nu", lambda nu: 7)
    with pytest.raises(StorageError, match=r"model\.json is damaged: its checksum"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("path", "change", "problem"),
    [
        ("model.tasks.$text", lambda tasks: [*tasks, "new"], "slopes should have the shape"),
        ("model.tasks", lambda tasks: ["a", "b", "c"], "tasks should be an array"),
        ("model.classes", lambda _: {"$text": ["a", "b", "c"]}, "slopes"),
        ("model.encoder.schema.numeric", lambda names: [*names, "more"], "means"),
        ("model.encoder.vocabularies.0.has_rare", lambda _: True, "shares of 'colour'"),
        ("model.encoder.date_parts", lambda _: [[99]], "date_parts"),
        ("model.encoder.flagged", lambda _: ["colour"], "flagged"),
        ("model.coefficients.intercepts.$array", lambda _: "a0", "intercepts"),
        ("model.coefficients.slopes.$array", lambda _: "a99", "a99"),
        ("model.uncertainty.covariances.$array", lambda _: "a8", "covariances"),
        ("model.coefficients", lambda _: None, "mapping"),
        ("arrays", lambda name: f"../{name}", "no file of arrays"),
    ],
)
def test_a_model_with_no_checksum_is_refused_by_its_shapes(tmp_path, path, change, problem):
    folder = shutil.copytree(FORMAT_1, tmp_path / "model")
    edit(folder, path, change)
    with pytest.raises(StorageError, match=f"model.json is damaged: .*{problem}"):
        load(folder)


def interrupted(monkeypatch, step, first, second):
    """Call `second` just before the given storage operation of `first`. False if it has fewer."""
    count = itertools.count()

    def wrapped(method):
        def call(*arguments, **keywords):
            if next(count) == step:
                second()
            return method(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("read", "write", "delete", "names"):
            patch.setattr(Folder, name, wrapped(getattr(Folder, name)))
        first()
    return next(count) > step


@pytest.mark.parametrize("rival", [0, 2], ids=["the old model again", "a third model"])
def test_a_save_or_load_may_be_overtaken_at_any_step(models, tmp_path, monkeypatch, rival):
    def save():
        models[1].save(tmp_path)

    def save_rival():
        models[rival].save(tmp_path)

    def check():
        assert load(tmp_path).nu in (1, 2, 3)

    for first, second in [(save, save_rival), (save, check), (check, save_rival)]:
        for step in itertools.count():
            models[0].save(tmp_path)
            reached = interrupted(monkeypatch, step, first, second)
            check()
            if not reached:
                break
        assert step >= 2


def test_arrays_of_a_save_in_progress_stay_and_abandoned_ones_go(models, tmp_path):
    recent, old = (tmp_path / f"arrays-{t}-{'0' * 16}.npz" for t in (int(time.time()), 1000))
    recent.touch()
    old.touch()
    models[0].save(tmp_path)
    assert (recent.exists(), old.exists()) == (True, False)


def test_a_copy_is_made_once_and_keeps_its_format(tmp_path):
    source, target = Folder.at(FORMAT_1), Folder.at(tmp_path)
    assert [copy_model(source, target) for _ in range(2)] == [True, False]
    assert json.loads(target.read("model.json"))["version"] == 1
    np.testing.assert_array_equal(load(tmp_path).coef_, load(FORMAT_1).coef_)
