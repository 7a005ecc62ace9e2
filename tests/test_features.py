"""Gaps, categories and dates, against designs that pandas builds."""

import calendar
import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from mtl_dask import Dataset, DirtyRegressor, MultiTaskPSVR
from mtl_dask.engine.source import read_part
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.features import Summary, categories, encoder
from mtl_dask.features.carry import carry_matrix
from mtl_dask.features.fitting import encoded, fit_encoder, summarise
from mtl_dask.io.memory import arrays, held_frame
from mtl_dask.storage import documents
from tests.oracles import assert_same, expanded_ridge


def sales(seed=0, rows=300, start="2024-01-01", days=30):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "store": rng.integers(0, 4, rows),
            "price": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(5, 1, rows)),
            "promo": rng.random(rows) < 0.3,
            "day": pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, days, rows), "D"),
            "colour": rng.choice(np.array(["red", "green", "blue", None]), rows),
        }
    )
    y = frame.price.fillna(9) * frame.store + (frame.colour == "red") + rng.normal(size=rows)
    return frame, y.to_numpy()


def fixed(**features):
    return MultiTaskPSVR("store", nu=2, lam=30, features=features)


def blocks_of(frame, steps):
    source = encoded(Dataset.from_arrays(frame), steps)
    return [block for part in source.parts for block in read_part(part, (), source.steps)]


def design(frame, steps):
    matrices = [sp.csr_array(block.X).toarray() for block in blocks_of(frame, steps)]
    return pd.DataFrame(np.vstack(matrices), columns=steps.names)


def fitted(frame, **settings):
    return fit_encoder(Dataset.from_arrays(frame), settings)


@pytest.mark.parametrize("block_bytes", [2000, 2**25])
@pytest.mark.parametrize("shared_only", [[], ["colour", "price"]])
def test_the_model_is_that_of_the_design_built_with_pandas(block_bytes, shared_only, monkeypatch):
    for module in (arrays, encoder):
        monkeypatch.setattr(module, "BLOCK_BYTES", block_bytes)
    frame, y = sales()
    weekdays = pd.get_dummies(frame.day.dt.day_name().str[:3])
    columns = {
        "price": frame.price.fillna(frame.price.mean()),
        "promo": frame.promo,
        "day (days)": (frame.day - pd.Timestamp(0)).dt.days,
        **{f"day ({day})": weekdays[day] for day in calendar.day_abbr},
        "price (missing)": frame.price.isna(),
        **{f"colour={level}": frame.colour == level for level in ("blue", "green", "red")},
        "colour (missing)": frame.colour.isna(),
    }
    X = pd.DataFrame(columns).to_numpy(float)
    shared = [i for i, name in enumerate(columns) if name.startswith(tuple(shared_only))]
    model = fixed(shared_only=shared_only).fit(frame, y)
    assert model.coef_names_.tolist() == list(columns)
    task = frame.store.to_numpy()
    slopes, intercepts = expanded_ridge(X, y, task, 2, 30, shared_only=shared)
    assert_same(model, (slopes, intercepts), 1e-6)
    expected = (X * slopes[task]).sum(axis=1) + intercepts[task]
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-6)


@pytest.mark.parametrize(("gap", "passes"), [(False, 1), (True, 3)])
def test_a_numeric_table_is_read_once_unless_it_has_gaps(gap, passes):
    frame, y = sales()
    frame = frame[["store", "price"]] if gap else frame[["store", "price"]].fillna(1)
    seen = []
    data = Dataset.from_arrays(frame, y).map(lambda block: seen.append(len(block)) or block)
    fixed().fit(data)
    assert sum(seen) == passes * len(frame)


@pytest.mark.parametrize("model", [fixed(), DirtyRegressor("store", lambda_b=0.1, lambda_s=0.05)])
def test_a_gap_that_training_never_had_takes_the_weighted_training_mean(model):
    frame, y = sales()
    frame, weight = frame[["store", "price"]].fillna(1), np.arange(len(frame)) % 3
    model.fit(frame, y, weight)
    rows = pd.DataFrame({"store": 2, "price": [np.nan, np.average(frame.price, weights=weight)]})
    gap, mean = model.predict(rows)
    assert gap == pytest.approx(mean)


def test_gaps_in_arrays_and_infinity_in_tables_are_errors():
    frame, y = sales()
    row = frame.price.isna().argmax()
    with pytest.raises(DataError, match=f"'x1' holds NaN in row {row}"):
        MultiTaskPSVR(0).fit(frame[["store", "price"]].to_numpy(), y)
    frame.loc[250, "price"] = np.inf
    with pytest.raises(DataError, match="'price' holds infinity in row 250"):
        fixed().fit(frame, y)


def test_columns_with_no_values_change_nothing():
    frame, y = sales()
    empty = frame.assign(a=np.nan, b=None, c=pd.NaT, d=pd.array([None] * len(y), "string"))
    expected = fixed().fit(frame, y).predict(frame)
    np.testing.assert_allclose(fixed().fit(empty, y).predict(empty), expected, atol=1e-8)


def test_a_new_level_is_rare_or_else_the_mean():
    rows = pd.DataFrame({"c": ["b", "new", None]})
    gapless = fitted(pd.DataFrame({"c": list("abbb")}))
    assert design(rows, gapless).to_numpy().tolist() == [[0, 1], [0.25, 0.75], [0.25, 0.75]]
    capped = fitted(pd.DataFrame({"c": [*"abbc", None]}), max_levels=1)
    assert capped.names == ("c=b", "c (rare)", "c (missing)")
    assert (design(rows, capped).to_numpy() == np.eye(3)).all()
    assert fitted(pd.DataFrame({"c": list("aabbc")}), min_count=2).names[-1] == "c (rare)"


def test_a_level_is_the_same_as_an_integer_a_float_or_text():
    steps = fitted(pd.DataFrame({"zip": [7, 8, 7]}), categorical=["zip"])
    for value in (7, 7.0, "7"):
        assert design(pd.DataFrame({"zip": [value]}), steps).to_numpy().tolist() == [[1, 0]]


def test_huge_integer_levels_stay_exact_or_are_refused():
    frame = pd.DataFrame({"store": 0, "sku": 2**60 + np.arange(20) % 2})
    model = fixed(categorical=["sku"]).fit(frame, np.arange(20))
    assert model.coef_names_.tolist() == [f"sku={2**60}", f"sku={2**60 + 1}"]
    with pytest.raises(DataError, match="'sku' was read as a number"):
        fixed(categorical=["sku"]).fit(Dataset.from_arrays(frame, np.arange(20)))


def test_an_identifier_is_refused_with_the_remedy():
    frame, y = sales()
    frame["order"] = [f"o{row}" for row in range(len(y))]
    with pytest.raises(DataError, match=r"'order' looks like an identifier.*300 rows.*drop"):
        fixed().fit(frame, y)
    model = fixed(drop=["order"]).fit(frame, y)
    assert model.predict(frame.drop(columns="order")).shape == y.shape


def test_counting_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(categories, "LEVEL_LIMIT", 500)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 2000)
    seen = []
    data = Dataset.from_arrays(pd.DataFrame({"id": np.arange(20_000).astype(str)}))
    with pytest.raises(DataError, match="more than 500 different values"):
        fit_encoder(data.map(lambda block: seen.append(len(block)) or block))
    assert sum(seen) < 10_000


def test_default_levels_suit_the_number_of_tasks_and_the_shape_of_the_tail():
    rows = np.arange(100_000)
    frame = pd.DataFrame({"c": (rows % 80).astype(str)})
    assert len(fitted(frame).names) == 80
    crowded = fit_encoder(Dataset.from_arrays(frame, task=rows))
    assert 4 * len(rows) * (len(crowded.names) - 1) ** 2 <= encoder.MOMENT_BYTES
    tail = pd.DataFrame({"c": np.where(rows < 5000, -1, rows % 3000).astype(str)})
    assert fitted(tail).names == ("c=-1", "c (rare)")
    assert len(fitted(tail, max_levels=500).names) == 501


def test_many_levels_are_expanded_sparsely_and_in_pieces(monkeypatch):
    monkeypatch.setattr(encoder, "BLOCK_BYTES", 2**16)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(20_000), "c": rng.integers(100, 600, 20_000).astype(str)})
    steps = fitted(frame, max_levels=500)
    expected = pd.get_dummies(frame[:900].astype({"c": pd.CategoricalDtype(np.unique(frame.c))}))
    np.testing.assert_array_equal(design(frame[:900], steps), expected.to_numpy(float))
    tracemalloc.start()
    blocks = blocks_of(frame, steps)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(blocks) > 5
    assert all(sp.issparse(block.X) for block in blocks)
    assert peak < len(frame) * 500 * 8 / 10


def test_dates_take_the_parts_that_their_span_supports():
    def names(step, periods, **settings):
        times = pd.date_range("2023-01-01", periods=periods, freq=step)
        return " ".join(fitted(pd.DataFrame({"t": times}), **settings).names)

    assert names("D", 5) == "t (days)"
    assert [part in names("D", 60) for part in ("Mon", "season", "hour")] == [True, False, False]
    assert [part in names("7h", 1300) for part in ("Mon", "season", "hour")] == [True] * 3
    assert "days" not in names("D", 5, date_parts=["weekday"])


def test_dates_are_read_in_their_own_time_zone_and_may_be_missing():
    times = pd.Series(pd.to_datetime(["1969-12-28 18:00", "2024-03-04 06:00", None]))
    frame = pd.DataFrame({"t": times.dt.tz_localize("America/Denver")})
    X = design(frame, fitted(frame))
    assert X["t (Sun)"].tolist() == [1, 0, 0.5]
    assert X["t (hour sin)"].tolist() == [-1, 1, 0]
    assert X["t (missing)"].tolist() == [0, 0, 1]
    with pytest.raises(DataError, match="'t' holds something other than a date in row 0"):
        design(pd.DataFrame({"t": ["2024-03-04"]}), fitted(frame))


@pytest.mark.parametrize("wrap", [lambda *a: a, lambda *a: [Dataset.from_arrays(*a)]])
def test_weight_and_offset_columns(wrap):
    frame, y = sales()
    weight, offset = np.arange(len(y)) % 3, np.linspace(0, 9, len(y))
    expected = fixed().fit(frame, y - offset, weight).predict(frame) + offset
    model = fixed(weight="w", offset="o").fit(*wrap(frame.assign(w=weight, o=offset), y))
    np.testing.assert_allclose(model.predict(*wrap(frame.assign(o=offset))), expected)
    with pytest.raises(DataError, match="column 'o'"):
        model.predict(*wrap(frame))


def test_partial_fit_keeps_the_first_encoding_and_the_weight_column():
    (first, y), (second, z) = sales(0), sales(1)
    first["w"], second["w"], second["colour"] = 1.0, 0.0, "pink"
    model = fixed(weight="w").partial_fit(first, y)
    before = model.coef_
    np.testing.assert_allclose(model.partial_fit(second, z).coef_, before)
    assert model.partial_fit(second.assign(w=1), z).coef_.shape == before.shape
    assert not np.allclose(model.coef_, before)


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        ({"max_level": 3}, SettingsError, "features.max_level: unknown key"),
        ({"min_count": 0}, SettingsError, "features.min_count"),
        ({"drop": ["color"]}, DataError, "did you mean 'colour'"),
        ({"shared_only": ["prize"]}, DataError, "did you mean 'price'"),
        ({"weight": "colour"}, DataError, "'colour' holds"),
    ],
)
def test_wrong_settings_are_named(features, error, message):
    with pytest.raises(error, match=message):
        fixed(**features).fit(*sales())


def test_settings_import_nothing_heavy():
    code = "import sys, mtl_dask.features.settings; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stored_summaries_merge_into_that_of_all_rows(monkeypatch):
    monkeypatch.setattr(held_frame, "SHORT_ROWS", 0)
    days = [sales(seed, 40, f"2024-0{seed + 1}-01")[0] for seed in range(3)]
    days[1] = days[1].assign(price=np.nan, colour="pink")
    stored = [documents.dump(summarise(Dataset.from_arrays(day)).to_document()) for day in days]
    merged = Summary.merge(
        [Summary.from_document(documents.restore(v, io.BytesIO(a))) for v, a in stored]
    )
    whole = pd.concat(days)
    steps = fit_encoder(Dataset.from_arrays(whole[:0]), summary=merged)
    pd.testing.assert_frame_equal(design(whole, steps), design(whole, fitted(whole)))


@pytest.mark.parametrize("seed", range(3))
def test_encoded_rows_carry_over_to_a_later_encoder(seed):
    old_day, new_day = sales(seed)[0], sales(seed + 9, start="2024-02-01")[0]
    old_day.loc[::7, "day"] = pd.NaT
    new_day = new_day.assign(price=new_day.price + 3, store=np.nan, colour="amber")
    old, new = fitted(old_day), fitted(pd.concat([old_day, new_day]), max_levels=2 + seed)
    matrix = carry_matrix(old, new, summarise(Dataset.from_arrays(old_day)))
    carried = design(old_day, old).to_numpy() @ matrix
    np.testing.assert_allclose(carried, design(old_day, new), atol=1e-9)


@pytest.mark.parametrize(
    "lossy", [{"max_levels": 1}, {"date_parts": ["trend"]}, {"map": {"type": "gaussian"}}]
)
def test_nothing_carries_over_what_was_lost(lossy):
    frame, _ = sales()
    rows = summarise(Dataset.from_arrays(frame))
    assert carry_matrix(fitted(frame, **lossy), fitted(frame), rows) is None
    assert carry_matrix(fitted(frame.dropna()), fitted(frame), rows) is None
