"""What the tests of files, stores and scores share."""

import numpy as np
import pandas as pd

from mtl_dask.engine.source import read_part


def sales(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "store": rng.integers(1, 5, rows),
            "unit_price": rng.integers(100, 999, rows) / 100,
            "visits": rng.integers(0, 50, rows),
            "region": rng.choice(["north", "south", "Köln"], rows),
            "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 28, rows), "D"),
        }
    )
    noise = rng.normal(size=rows)
    return frame.assign(units=(frame.store * frame.unit_price + noise).round(3))


def as_frame(source):
    """All the rows of a table source, under their column names."""
    schema, frames = source.schema, []
    for part in source.parts:
        for block in read_part(part, (), source.steps):
            columns = dict(zip(schema.numeric, block.X.T, strict=True))
            columns |= {name: v for name, v in block.columns.items() if name in schema.columns}
            columns |= {schema.task: block.task, schema.weight: block.weight}
            columns |= dict.fromkeys(schema.target, block.y)
            frames.append(pd.DataFrame({k: np.asarray(v) for k, v in columns.items() if k}))
    return pd.concat(frames, ignore_index=True)


def assert_same_rows(source, expected):
    found = as_frame(source)
    assert sorted(found) == sorted(expected)
    expected = expected.reset_index(drop=True)[list(found)]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)
