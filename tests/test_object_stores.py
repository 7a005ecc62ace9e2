"""Keys, folder markers, conflicts and credentials, against an S3 server on loopback."""

import json
import os
import pickle
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import boto3
import numpy as np
import obstore
import pytest
import zarr
from botocore.config import Config
from moto.s3.responses import S3Response

from mtl_dask import Dataset
from mtl_dask.errors import SettingsError, StorageError
from mtl_dask.storage import object_store
from mtl_dask.storage.folder import Folder
from tests.clusters import proxy


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bucket(s3_url, s3_options):
    """The same bucket through AWS's own client."""
    s3 = boto3.Session().resource("s3", endpoint_url=s3_options["endpoint"])
    return s3.Bucket(s3_url.removeprefix("s3://"))


@pytest.fixture
def no_aws_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if not name.endswith(("_FILE", "_DISABLED")):
            monkeypatch.delenv(name)


@pytest.fixture
def signers(s3_url, s3_options, no_aws_variables, monkeypatch):
    """An endpoint, and the key and region of each request to it. The environment names none."""
    seen = []

    def note(request):
        scope = request.headers.get("Authorization", "").partition("Credential=")[2].split("/")
        seen.append(tuple(scope[0:3:2]))

    with proxy(s3_options, note) as options:
        # Should a test's credentials be passed over, the client still asks only this server.
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", options["endpoint"])
        yield options["endpoint"], seen


def test_keys_are_taken_as_written(s3_url, bucket):
    names = ["run#1", "run#2", "run?v=1", "ts=00%3A00", "ts=00:00", "100%", "a b+é"]
    for name in names:
        Folder.at(f"{s3_url}/{name}").write(name, name.encode())
    assert {o.key for o in bucket.objects.all()} == {f"{name}/{name}" for name in names}
    assert [(Folder.at(s3_url) / name).read(name).decode() for name in names] == names


def test_folder_markers_are_ignored_but_empty_files_are_not(s3_url, bucket):
    markers = ["f/", "f/a/", "f/a/deep/", "f/empty/", "f/a_$folder$", "new/"]
    for key in [*markers, "f/a/blank", "f/blank"]:
        bucket.put_object(Key=key, Body=b"")
    folder = Folder.at(s3_url)
    assert folder.names() == ["f/a/blank", "f/blank"]
    assert (folder / "f").children() == ["a", "blank"]
    assert ((folder / "new").children(), folder.fingerprint("new")) == ([], None)


def test_a_zarr_group_among_folder_markers(s3_url, bucket):
    group = zarr.open_group(Folder.at(f"{s3_url}/g#1").zarr_store(read_only=False), mode="w")
    for task in "ab":
        group.create_group(task).create_array("X", data=np.ones((3, 2)))
    for key in ("g#1/", "g#1/a/", "g#1/a/X/"):
        bucket.put_object(Key=key, Body=b"")
    assert [len(block) for block in Dataset.open(f"{s3_url}/g#1").blocks()] == [3, 3]


@pytest.mark.parametrize("replace", [False, True])
def test_a_conflict_is_tried_again_but_not_for_ever(s3_url, monkeypatch, replace):
    put, conflicts = S3Response.put_object, [409, 409]

    def conflicting(self):
        if conflicts:
            return conflicts.pop(), {}, "<Error><Code>ConditionalRequestConflict</Code></Error>"
        return put(self)

    monkeypatch.setattr(S3Response, "put_object", conflicting)
    monkeypatch.setattr(object_store, "CONFLICT_PAUSES", (0, 0, 0))
    (folder := Folder.at(s3_url)).write("a", b"ours", replace=replace)
    assert (folder.read("a"), conflicts) == (b"ours", [])
    conflicts += [409] * 3
    with pytest.raises(StorageError, match="keeps meeting other writes"):
        folder.write("b", b"ours", replace=replace)


def test_parts_grow_so_that_a_large_upload_has_few_enough(s3_url, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "MOST_PARTS", 2)
    (path := tmp_path / "large").write_bytes(content := os.urandom(11 * 2**20 + 1))
    (folder := Folder.at(s3_url)).upload("large", path)
    assert folder.fingerprint("large").version.endswith("-2")
    assert folder.read("large") == content


@pytest.mark.parametrize(("timeout", "first"), [(60, 0.01), ("1m", "10ms")])
def test_durations_as_yaml_gives_them(s3_url, s3_options, timeout, first):
    retry = {"max_retries": 2, "retry_timeout": timeout, "backoff": {"init_backoff": first}}
    requests = []
    with proxy(s3_options, lambda request: requests.append(request) or "unavailable") as options:
        folder = Folder.at(s3_url, options | {"retry_config": retry, "timeout": timeout})
        with pytest.raises(StorageError):
            folder.read("a")
    assert len(requests) == 3
    assert folder.store.retry_config["retry_timeout"] == timedelta(minutes=1)


def test_the_options_of_s3fs_and_deltalake(s3_url, signers):
    endpoint, seen = signers
    client = {"endpoint_url": endpoint, "region_name": "eu-west-1"}
    s3fs = {"key": "s3fs", "secret": "dummy", "token": None, "anon": False, "client_kwargs": client}
    delta = {"AWS_ACCESS_KEY_ID": "delta", "AWS_SECRET_ACCESS_KEY": "dummy"}
    delta |= {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-west-2", "AWS_ALLOW_HTTP": "true"}
    for options in (s3fs, delta, {"anon": True, "endpoint_url": endpoint}):
        Folder.at(s3_url, options).fingerprint("a")
    assert seen == [("s3fs", "eu-west-1"), ("delta", "us-west-2"), ("",)]


@pytest.mark.parametrize("wrong", [{"use_ssl": True}, {"retry_config": {"retry_timeout": "soon"}}])
def test_a_wrong_option_gets_the_forms_that_work(s3_options, wrong):
    with pytest.raises(StorageError, match=r"Storage options are .* retry_timeout: 60s"):
        Folder.at("s3://bucket", s3_options | wrong).names()


def test_a_profile_signs_requests_and_is_read_again_after_a_login(s3_url, signers, tmp_path):
    endpoint, seen = signers
    keys = "[work]\naws_access_key_id = {}\naws_secret_access_key = dummy\n"
    (tmp_path / "credentials").write_text(keys.format("first"))
    (tmp_path / "config").write_text(
        f"[profile work]\nendpoint_url = {endpoint}\nregion = eu-west-1"
    )
    folder = Folder.at(s3_url, {"profile": "work"})
    pickle.loads(pickle.dumps(folder.store)).list().collect()
    (tmp_path / "credentials").write_text(keys.format("second"))
    folder.names()
    assert seen == [("first", "eu-west-1"), ("second", "eu-west-1")]


AWS_CONFIG = """
[default]
aws_access_key_id = usual
aws_secret_access_key = dummy
endpoint_url = http://127.0.0.1:1
region = eu-west-1
[profile private]
aws_access_key_id = private
aws_secret_access_key = dummy
region = us-west-2
services = own
[services own]
s3 =
  endpoint_url = http://127.0.0.1:2
"""
KEYS = {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "dummy"}


def destination(url):
    """The server, key and region that a presigned URL names. Signing sends no request."""
    parts = urlsplit(url)
    key, _, region, *_ = parse_qs(parts.query)["X-Amz-Credential"][0].split("/")
    return parts.netloc, key, region


def our_destination(options):
    store = Folder.at("s3://bucket", options).store
    return destination(obstore.sign(store, "GET", "a", timedelta(minutes=1)))


@pytest.mark.parametrize("profile", [None, "private"])
@pytest.mark.parametrize(
    "variables",
    [
        {},
        KEYS,
        {"AWS_PROFILE": "private"},
        {"AWS_DEFAULT_PROFILE": "private"},
        {"AWS_PROFILE": "private"} | KEYS,
        {"AWS_DEFAULT_REGION": "ap-south-1"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:3"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:3", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:4"},
    ],
    ids=" ".join,
)
def test_the_server_key_and_region_are_those_of_boto3(
    no_aws_variables, tmp_path, monkeypatch, profile, variables
):
    (tmp_path / "config").write_text(AWS_CONFIG)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    client = boto3.Session(profile_name=profile).client(
        "s3", config=Config(signature_version="s3v4")
    )
    expected = client.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "a"})
    assert our_destination({"profile": profile}) == destination(expected)


def test_options_come_before_variables_and_profiles(no_aws_variables, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(AWS_CONFIG)
    keys = {"key": "option", "secret": "dummy"}
    assert our_destination(keys) == ("127.0.0.1:1", "option", "eu-west-1")
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:3")
    endpoint = {"endpoint": "http://127.0.0.1:5"}
    assert our_destination(endpoint) == ("127.0.0.1:5", "usual", "us-east-2")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:4")
    with pytest.raises(SettingsError, match="AWS_ENDPOINT_URL_S3 names another endpoint"):
        our_destination(endpoint)


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", None])
def test_amazons_standard_endpoint_is_left_to_obstore(no_aws_variables, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, "https://s3.amazonaws.com")
    keys = {"key": "option", "secret": "dummy"}
    for region in (None, "us-east-1", "eu-west-1"):
        assert "endpoint" not in Folder.at("s3://bucket", keys | {"region": region}).store.config


@pytest.mark.parametrize(
    ("options", "message"),
    [({"profile": "wrok"}, r"profile \(wrok\) could not be found"), ({}, "no AWS credentials")],
)
def test_missing_credentials_are_named(no_aws_variables, options, message):
    with pytest.raises(SettingsError, match=message):
        Folder.at("s3://bucket", options | {"endpoint": "http://127.0.0.1:1"}).names()


def test_no_key_is_used_after_it_expires(s3_url, signers, tmp_path):
    endpoint, seen = signers
    # Each key is named after the second at which it expires.
    (tmp_path / "issue.sh").write_text(
        "end=$(($(date +%s) + 2))\n"
        """printf '{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "dummy", """
        """"Expiration": "%s"}' $end $(date -u -d @$end +%FT%TZ)"""
    )
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = {endpoint}\ncredential_process = sh {tmp_path}/issue.sh"
    )
    folder = Folder.at(s3_url)
    folder.names()
    expiry = int(seen[-1][0])
    time.sleep(max(0, expiry - time.time()))
    folder.names()
    assert int(seen[-1][0]) > expiry


def test_a_missing_name_is_deleted_quietly_where_the_store_refuses_it():
    names = {f"/bucket/{number}" for number in range(40)}

    class Deleting(BaseHTTPRequestHandler):
        """As Google's XML API answers."""

        def do_DELETE(self):
            self.send_response_only(204 if self.path in names else 404)
            names.discard(self.path)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Deleting) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        account = {"gcs_base_url": url, "disable_oauth": True}
        account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        options = {"service_account_key": json.dumps(account), "allow_http": True}
        try:
            Folder.at("gs://bucket", options).delete("missing", *map(str, range(1, 40)))
        finally:
            server.shutdown()
    assert names == {"/bucket/0"}


@pytest.mark.parametrize(
    "host",
    [
        "abfss://data@account.dfs.core.windows.net",
        "abfss://data@account",
        "wasbs://data@account.blob.core.windows.net",
    ],
)
def test_azures_addresses_name_a_container_and_an_account(host):
    options = {"account_key": "ZHVtbXk=", "endpoint": "http://127.0.0.1:1"}
    store = Folder.at(f"{host}/sales#1", options).store
    found = store.config["container_name"], store.config["account_name"], store.prefix
    assert found == ("data", "account", "sales#1")


@pytest.mark.parametrize(
    "url",
    [
        "abfss://data:hidden@account/a",
        "abfss://data@account/a?sv=2024&sig=hidden",
        "s3://bucket/a?X-Amz-Credential=hidden",
        "https://127.0.0.1/a?t=hidden",
    ],
)
def test_a_signed_address_is_refused(url):
    with pytest.raises(SettingsError, match=r"^give credentials in the environment"):
        Folder.at(url)
