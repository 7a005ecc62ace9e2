import json
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import numpy as np
import pandas as pd
import pytest
import zarr

from mtl_dask import Dataset, MultiTaskPSVR, ingest
from mtl_dask.core.schema import Roles
from mtl_dask.errors import DataError, SettingsError, StorageError
from mtl_dask.io.files import FileChangedError, ReadOptions, list_files, open_files
from mtl_dask.io.formats import pieces
from mtl_dask.io.store import ingest as ingesting
from mtl_dask.io.store import prune, read_manifest, store_source, update_store
from mtl_dask.storage.folder import Folder
from tests.files import as_frame, assert_same_rows, sales

ROLES = Roles("store", ("units",))


def day(number, seed=0):
    return sales(seed=10 * seed + number).assign(day=pd.Timestamp(2024, 3, number))


class Site:
    """A folder of daily files and their store."""

    def __init__(self, root):
        self.drops, self.store = root / "drops", root / "store"

    def drop(self, number, frame=None):
        frame = day(number) if frame is None else frame
        self.drops.write(f"{number}.parquet", frame.to_parquet())

    def list(self, pattern="*"):
        return list_files([self.drops / pattern], ReadOptions())

    def update(self, pattern="*", **settings):
        return update_store(self.store, self.list(pattern), ROLES, time="day", **settings)

    def holds(self, *frames):
        assert_same_rows(Dataset.open(self.store), pd.concat(frames))


@pytest.fixture
def site(tmp_path):
    return Site(Folder.at(tmp_path))


@pytest.fixture(params=["disk", "s3"])
def anywhere(request, tmp_path):
    return Site(
        Folder.at(tmp_path if request.param == "disk" else request.getfixturevalue("s3_url"))
    )


def names(addresses):
    return [address.rpartition("/")[2] for address in addresses]


def test_only_new_and_changed_files_are_ingested(anywhere):
    site = anywhere
    for number in (1, 3, 4):
        site.drop(number)
    first = site.update().manifest
    assert site.update().manifest == first

    site.drop(2)
    site.drop(3, day(3, seed=1))
    site.drops.delete("4.parquet")
    update = site.update(mirror=True)
    changes = [names(files) for files in (update.added, update.replaced, update.dropped)]
    assert changes == [["2.parquet"], ["3.parquet"], ["4.parquet"]]
    assert update.manifest == read_manifest(site.store)
    assert update.manifest.number == first.number + 1
    assert update.manifest.segments[0] == first.segments[0]
    site.holds(day(1), day(2), day(3, seed=1))
    assert_same_rows(store_source(site.store, first), pd.concat([day(1), day(3), day(4)]))


def test_appending_keeps_unlisted_files_and_a_moved_one_counts_once(site, tmp_path):
    site.drop(1)
    site.update()
    (tmp_path / "drops").rename(tmp_path / "done")
    site.drop(2)
    site.update()
    site.holds(day(1), day(2))
    ingest(tmp_path / "done", site.store, task="store", target="units", time="day")
    site.holds(day(1), day(2))


def test_the_manifest_selects_segments_without_reading_them(site):
    site.drop(1)
    site.drop(2, day(2).assign(visits=None, day="2024-03-02"))
    site.drop(3, day(3).assign(rain=1.5))
    manifest = site.update("[13]*").manifest
    manifest = site.update().manifest
    one, two, three = manifest.segments
    assert two.time_range == ("2024-03-02T00:00:00.000000",) * 2
    assert (two.rows, two.nulls, names([two.file])) == (60, {"visits": 60}, ["2.parquet"])
    (site.store / "segments" / three.id).remove()
    window = store_source(site.store, manifest, [one, two])
    assert window.schema.keep == ("day",)
    assert_same_rows(window, pd.concat([day(1), day(2).assign(visits=np.nan)]))


def test_a_store_is_plain_zarr_with_rows_grouped_by_task(site):
    site.drop(1)
    [segment] = site.update().manifest.segments
    group = zarr.open_group(site.store.address, mode="r")["segments"][segment.id]
    expected = day(1).iloc[group["position"][:]]
    np.testing.assert_array_equal(group["X"][:], expected[["unit_price", "visits"]])
    np.testing.assert_array_equal(group["task"][:], expected.store)
    np.testing.assert_array_equal(group[segment.columns["day"]][:], expected.day)
    region = group[segment.columns["region"]]
    assert [region.attrs["levels"][code] for code in region[:]] == expected.region.tolist()
    assert np.count_nonzero(np.diff(group["task"][:])) == 3


def test_a_store_can_be_read_in_other_roles(site):
    site.drop(1)
    site.update()
    roles = Roles("region", ("visits",), ("units", "store"), categorical=("store",))
    source = open_files([site.store], roles)
    assert (source.schema.numeric, source.schema.categorical) == (("units",), ("store",))
    assert_same_rows(source, day(1).drop(columns="unit_price"))


DAMAGE = {
    "deleted": lambda data: None,
    "truncated": lambda data: data[:-9],
    "altered": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["X/c.0.0", "task/c.0", "column0/zarr.json"])
def test_a_damaged_chunk_is_an_error_naming_it(site, name, damage):
    site.drop(1)
    name = f"segments/{site.update().manifest.segments[0].id}/{name}"
    data = DAMAGE[damage](site.store.read(name))
    site.store.delete(name) if data is None else site.store.write(name, data)
    with pytest.raises(StorageError, match=f"{name} is (missing|damaged)"):
        MultiTaskPSVR().fit(Dataset.open(site.store))


def test_a_valid_chunk_in_the_wrong_place_is_an_error(site):
    site.drop(1)
    site.drop(2)
    one, two = (f"segments/{segment.id}/X/c.0.0" for segment in site.update().manifest.segments)
    site.store.write(one, site.store.read(two))
    with pytest.raises(StorageError, match=f"{one} is damaged"):
        as_frame(Dataset.open(site.store))


def test_an_altered_or_newer_manifest_is_refused(site):
    site.drop(1)
    site.update()
    text = site.store.read(name := "manifests/0000000001.json")
    site.store.write(name, text.replace(b'"rows": 60', b'"rows": 50'))
    with pytest.raises(StorageError, match=f"{name} is damaged"):
        Dataset.open(site.store)
    site.store.write(name, json.dumps(json.loads(text) | {"version": 3}).encode())
    with pytest.raises(StorageError, match="upgrade"):
        Dataset.open(site.store)


def test_a_bad_file_commits_nothing(site):
    site.drop(1)
    site.update()
    site.drop(2)
    site.drop(3, day(3).assign(units=np.nan))
    with pytest.raises(DataError, match=r"3\.parquet"):
        site.update()
    listed = site.list("2*")
    site.drop(2, day(2, seed=1))
    with pytest.raises(FileChangedError, match=r"2\.parquet"):
        update_store(site.store, listed, ROLES, time="day")
    site.holds(day(1))


def test_other_settings_read_the_files_again_or_are_refused(site):
    site.drop(1)
    site.drop(2)
    site.update()
    other = Roles("store", ("visits",))
    with pytest.raises(SettingsError, match="ingested with target"):
        update_store(site.store, site.list("1*"), other, time="day")
    assert len(update_store(site.store, site.list(), other, time="day").replaced) == 2
    assert Dataset.open(site.store).schema.target == ("visits",)


@pytest.mark.parametrize("out", ["drops", "drops/store", ".", "notes", "notes/a.txt"])
def test_a_store_never_goes_over_the_input_or_anything_else(site, tmp_path, out):
    site.drop(1)
    Folder.at(tmp_path).write("notes/a.txt", b"mine")
    before = Folder.at(tmp_path).fingerprints()
    with pytest.raises(StorageError, match=r"overlaps the input|not a store"):
        ingest(site.drops, tmp_path / out, task="store", target="units")
    assert Folder.at(tmp_path).fingerprints() == before


def test_writers_at_once_lose_no_rows_and_double_none(anywhere):
    for number in range(1, 5):
        anywhere.drop(number)
    with ThreadPoolExecutor(6) as pool:
        updates = list(pool.map(anywhere.update, ["1*", "2*", "3*", "4*", "1*", "[23]*"]))
    assert sum(len(update.added) for update in updates) == 4
    anywhere.holds(*map(day, range(1, 5)))


def before_commit(monkeypatch, interruption):
    """Run something once, just as the next ingest is about to commit."""

    def commit(*arguments):
        monkeypatch.undo()
        interruption()
        return ingesting.commit(*arguments)

    monkeypatch.setattr(ingesting, "commit", commit)


def test_the_loser_of_a_race_commits_on_top_of_the_winner(site, monkeypatch):
    site.drop(1)
    site.drop(2)
    before_commit(monkeypatch, lambda: site.update("2*"))
    assert site.update("1*", mirror=True).manifest.number == 2
    site.holds(day(1), day(2))


def test_a_slow_writer_never_puts_back_an_older_version(site, monkeypatch):
    site.drop(1)
    before_commit(monkeypatch, lambda: (site.drop(1, day(1, seed=1)), site.update()))
    with pytest.raises(FileChangedError):
        site.update()
    site.holds(day(1, seed=1))


def test_pruning_spares_what_is_in_use_or_recent(anywhere):
    site, ids = anywhere, []
    for seed in range(3):
        site.drop(1, day(1, seed))
        ids.append(site.update().manifest.segments[0].id)
    assert prune(site.store) == []
    assert prune(site.store, timedelta(0), spare=ids[:1]) == [ids[1]]
    assert (site.store / "segments").children() == [ids[0], ids[2], "zarr.json"]
    site.holds(day(1, seed=2))


def test_an_ingest_whose_segments_were_pruned_does_not_commit(site, monkeypatch):
    site.drop(1)
    site.update()
    site.drop(2)
    before_commit(monkeypatch, lambda: prune(site.store, timedelta(0)))
    with pytest.raises(StorageError, match="pruned"):
        site.update()
    site.holds(day(1))


def update_and_die(site, step):
    """Ingest, and be killed on reaching the given call that changes the disk."""
    calls = count()

    def fatal(function):
        def call(*arguments, **options):
            if next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("mkdir", "fsync", "link", "replace", "unlink"):
        setattr(os, name, fatal(getattr(os, name)))
    site.update(mirror=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("earlier", [False, True], ids=["first ingest", "restated file"])
def test_a_kill_at_any_step_leaves_the_old_rows_or_the_new(site, tmp_path, earlier):
    old, new = (day(1, seed)[["store", "visits", "day", "units"]] for seed in (0, 1))
    site.drop(1, old)
    site.update()
    saved = (tmp_path / "store").rename(tmp_path / "saved")
    site.drop(1, new)
    outcomes = []
    for step in count():
        site.store.remove()
        if earlier:
            shutil.copytree(saved, site.store.address)
        child = multiprocessing.get_context("fork").Process(
            target=update_and_die, args=(site, step)
        )
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        outcomes.append(committed := read_manifest(site.store).number > earlier)
        if committed or earlier:
            site.holds(new if committed else old)
        site.update(mirror=True)
        site.holds(new)
    assert child.exitcode == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(False) > 15
    assert outcomes.count(True) >= 2


def test_ingest_and_fit_on_a_cluster_through_s3(s3_url, s3_options, client, monkeypatch):
    monkeypatch.setattr(pieces, "SMALL_BYTES", 0)
    monkeypatch.setattr(pieces, "RANGE_BYTES", 1500)
    root, frames = Folder.at(s3_url), [sales(seed=0), sales(seed=1)]
    root.write("in/part=a/0.csv", frames[0].to_csv(index=False).encode())
    root.write("in/part=b/1.parquet", frames[1].to_parquet())
    roles = {"task": "store", "target": "units", "storage_options": s3_options}
    data = ingest(f"{s3_url}/in/*/*", f"{s3_url}/store", **roles)
    whole = pd.concat([frames[0].assign(part="a"), frames[1].assign(part="b")])
    assert_same_rows(data, whole)
    expected = MultiTaskPSVR(task_column="store", nu=1, lam=1)
    expected.fit(whole.drop(columns="units"), whole.units)
    np.testing.assert_allclose(
        MultiTaskPSVR(nu=1, lam=1).fit(data).coef_, expected.coef_, atol=1e-8
    )
    secret = s3_options["secret_access_key"].encode()
    assert not any(secret in root.read(name) for name in root.names())


def test_a_zarr_group_is_ingested_like_a_file(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {"X": rng.normal(size=(50, 3)), "y": rng.normal(size=50), "task": np.arange(50) % 4}
    zarr.save_group(tmp_path / "mine.zarr", **arrays)
    for _ in range(2):
        data = ingest(tmp_path / "mine.zarr", tmp_path / "store")
    assert_same_rows(data, as_frame(Dataset.from_arrays(**arrays)))
