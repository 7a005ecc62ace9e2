import logging
import os
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen
from uuid import uuid4

import pytest
from distributed import Client, LocalCluster

ROOT = Path(__file__).parents[1]
# A test that lacks credentials must fail, and not look for a cloud machine's.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def cluster():
    """Two real worker processes on loopback."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def tls_scheduler(tmp_path_factory):
    """A `dask scheduler` process with mutual TLS, to which a test adds workers."""
    from tests.clusters import TlsCluster

    with TlsCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def s3_options():
    """The storage options of a real S3 server on loopback, for workers that have no environment."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "endpoint": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "access_key_id": "testing",
        "secret_access_key": "not-a-real-secret",
        "region": "us-east-1",
        "client_options": {"allow_http": True},
    }
    server.stop()


@pytest.fixture
def s3_url(s3_options, monkeypatch):
    """A new empty bucket, which this process and its children reach through the environment."""
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("endpoint", "access_key_id", "secret_access_key", "region"):
        monkeypatch.setenv(f"AWS_{name.upper()}", s3_options[name])
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    bucket = f"bucket-{uuid4().hex}"
    urlopen(Request(f"{s3_options['endpoint']}/{bucket}", method="PUT")).close()
    return f"s3://{bucket}"


@pytest.fixture(
    scope="module",
    params=[
        "duckdb",
        "postgres",
        pytest.param("databricks", marks=pytest.mark.spark),
        pytest.param("bigquery", marks=pytest.mark.zetasql),
    ],
)
def warehouse(request):
    """Each engine that runs a dialect of the SQL export."""
    from tests.warehouses import Warehouse, in_duckdb, in_postgres, postgres_server

    if request.param == "duckdb":
        yield Warehouse("duckdb", in_duckdb)
    elif request.param == "postgres":
        with postgres_server() as database:
            yield Warehouse("postgres", partial(in_postgres, database))
    elif request.param == "databricks":
        from tests.spark import in_spark, spark_session

        with spark_session() as spark:
            yield Warehouse("databricks", partial(in_spark, spark))
    else:
        from tests.zetasql_engine import in_zetasql

        yield Warehouse("bigquery", in_zetasql)
