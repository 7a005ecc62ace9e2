import os

import pytest

from mtl_dask.errors import SettingsError
from mtl_dask.storage.folder import Folder


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return (
        Folder.at(tmp_path if request.param == "disk" else request.getfixturevalue("s3_url")) / "f"
    )


def test_objects_are_written_listed_and_deleted(folder):
    assert (folder.names(), folder.children(), folder.fingerprint("a")) == ([], [], None)
    with pytest.raises(FileNotFoundError):
        folder.read("a")
    for name in ("a", "b/c=1%2F2 é/d"):
        folder.write(name, name.encode())
    assert [folder.read(name) for name in folder.names()] == [b"a", "b/c=1%2F2 é/d".encode()]
    assert folder.fingerprints()["a"] == folder.fingerprint("a")
    assert folder.children() == ["a", "b"]
    folder.delete("b/c=1%2F2 é/d", "never there")
    assert folder.children() == ["a"]


def test_a_create_only_write_never_replaces(folder):
    folder.write("a", b"first", replace=False)
    with pytest.raises(FileExistsError):
        folder.write("a", b"second", replace=False)
    assert (folder.names(), folder.read("a")) == (["a"], b"first")


def test_a_write_that_cannot_reach_the_disk_is_never_visible(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (folder := Folder.at(tmp_path)).write("a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.write("a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("url", ["s3://key:secret@bucket/a", "s3://key:secret/more@bucket/a"])
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(SettingsError) as error:
        Folder.at(url)
    assert "secret" not in str(error.value)
