"""Run an exported query in a local Spark, which stands for Databricks."""

import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from tests.warehouses import tables_of

SETTINGS = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    # Its clock skips and repeats an hour, which must change no result.
    "spark.sql.session.timeZone": "America/New_York",
}


@contextmanager
def spark_session():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost")
    with TemporaryDirectory() as folder:
        builder = SparkSession.builder.master("local[1]").config(map=SETTINGS)
        with builder.config("spark.sql.warehouse.dir", folder).getOrCreate() as spark:
            spark.sparkContext.setLogLevel("OFF")
            yield spark


def in_spark(spark, export, rows):
    tables = tables_of(export, rows)
    tables["input"] = tables["input"].append_column("position", pa.array(np.arange(len(rows))))
    with TemporaryDirectory() as folder:
        for name, table in tables.items():
            pq.write_table(table, f"{folder}/{name}", coerce_timestamps="us")
            spark.read.parquet(f"{folder}/{name}").createOrReplaceTempView(name)
        spark.sql((export / "score.sql").read_text("utf-8")).write.parquet(f"{folder}/scores")
        scores = pq.read_table(f"{folder}/scores")
    return scores.sort_by("position").drop_columns("position").to_pandas()
