"""Run an exported query in DuckDB, and in a PostgreSQL server that is started on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import duckdb
import pandas as pd
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from psycopg import sql

from mtl_dask.io.sql_export import export_sql
from mtl_dask.storage.folder import Folder


class Warehouse(NamedTuple):
    dialect: str
    #: Takes an export's folder and the input's rows, and gives the result in the input's order.
    run: Callable


def exported(estimator, dialect, folder):
    estimator.save(folder / "model")
    export_sql(Folder.at(folder / "model"), dialect, Folder.at(folder / "sql"))
    return folder / "sql"


def tables_of(export, rows):
    given = rows if isinstance(rows, pa.Table) else pa.Table.from_pandas(rows, preserve_index=False)
    return {"input": given} | {path.stem: pq.read_table(path) for path in export.glob("*.parquet")}


def in_duckdb(export, rows):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        for name, table in tables_of(export, rows).items():
            database.register(name, table)
        return database.sql((export / "score.sql").read_text("utf-8")).df()


def in_postgres(database, export, rows):
    with database.transaction(force_rollback=True), database.cursor() as cursor:
        for name, table in tables_of(export, rows).items():
            fields = [
                sql.SQL("{} " + _type(f.type)).format(sql.Identifier(f.name)) for f in table.schema
            ]
            cursor.execute(sql.SQL(f"CREATE TABLE {name} ({{}})").format(sql.SQL(",").join(fields)))
            with cursor.copy(f"COPY {name} FROM STDIN") as copy:
                for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
                    copy.write_row(row)
        cursor.execute((export / "score.sql").read_text("utf-8"))
        return pd.DataFrame(cursor.fetchall(), columns=[each.name for each in cursor.description])


def _type(kind):
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    names = {"double": "float8", "float": "float4", "bool": "bool", "date32[day]": "date"}
    return "bigint" if pa.types.is_integer(kind) else names.get(str(kind), "text")


@contextmanager
def postgres_server():
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None:
        pytest.skip("there is no PostgreSQL server here: install Debian's postgresql package")
    programs = Path(found).resolve().parent
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k '' -F -c jit=off"
        run("pg_ctl", "start", "-w", "-l", "log", "-o", options)
        try:
            address = {"host": "127.0.0.1", "port": port, "user": "tester", "dbname": "postgres"}
            with psycopg.connect(**address, autocommit=True) as database:
                yield database
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
