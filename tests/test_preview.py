"""A dry run's memory follows the groups' nesting and the model, as a real run's does."""

import json

import numpy as np
import pandas as pd
import pytest

from mtl_dask.pipeline.footprint import PROCESS_BYTES
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.preview import preview

FEATURES = [f"x{j}" for j in range(30)]


@pytest.fixture
def projected(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(20_000, 31)), columns=[*FEATURES, "y"])
    rows["shop"], rows["item"] = rng.integers(2000, size=(2, len(rows)))
    rows.assign(region=rows.shop % 10).to_parquet(tmp_path / "rows.parquet")

    def projected(groups=(), **sections):
        data = {"source": "rows.parquet", "task": "shop", "target": "y", "features": FEATURES}
        model = {"type": "psvr", "groups": groups}
        fields = {"name": "a", "data": data, "model": model, "out": "model", "report": False}
        (file := tmp_path / "pipeline.yaml").write_text(json.dumps(fields | sections))
        return preview(load_pipeline(file), None).memory - PROCESS_BYTES

    return projected


def test_a_crossed_group_takes_memory_and_an_enclosing_one_does_not(projected):
    assert projected(["region"]) == projected() < projected(["item"]) / 2


def test_shared_only_columns_take_less(projected):
    assert 0 < projected(features={"shared_only": FEATURES[2:]}) < projected() / 2
