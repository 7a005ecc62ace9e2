import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.io.formats import pieces
from tests.files import as_frame, assert_same_rows, sales

FRAME = sales()
CLEAN = FRAME.to_csv(index=False)
HEADER, _, BODY = CLEAN.partition("\n")


@pytest.fixture
def read(tmp_path):
    def read(content, name="sales.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Dataset.from_files(tmp_path / name, **{"task": "store", "target": "units"} | options)

    return read


@pytest.fixture
def large(monkeypatch):
    """Small files take the path of large ones: ranges of lines, parsed when they are needed."""
    monkeypatch.setattr(pieces, "SMALL_BYTES", 0)
    monkeypatch.setattr(pieces, "RANGE_BYTES", 500)


AS_SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "rows of delimiters": CLEAN.replace("\n", "\n,,,,,\n", 5) + ",,\n",
    "title": "Sales by store, March\n\n" + CLEAN,
    "padded title": "Sales,,,,,\n,,,,,\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "row numbers": FRAME.to_csv(),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "spaces in the header": HEADER.replace(",", " , ") + "\n" + BODY,
    "other case in the header": CLEAN.replace("store", "Store").replace("units", "UNITS"),
    "day first": FRAME.to_csv(index=False, date_format="%d/%m/%Y"),
    "month first": FRAME.to_csv(index=False, date_format="%m/%d/%Y %H:%M"),
    "month names": FRAME.to_csv(index=False, date_format="%d-%b-%Y"),
    "zones": FRAME.to_csv(index=False, date_format="%Y-%m-%dT%H:%M:%S+02:00"),
}


@pytest.mark.parametrize("form", AS_SAVED)
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_file_as_people_save_it_gives_the_clean_rows(read, form, size, request):
    if size == "large":
        request.getfixturevalue("large")
    data = read(AS_SAVED[form])
    assert data.n_rows == len(FRAME)
    assert (data.schema.categorical, data.schema.dates) == (("region",), ("day",))
    assert_same_rows(data, FRAME)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_and_truncated_ones_refused(read, suffix, compress):
    packed = compress(CLEAN.encode())
    assert_same_rows(read(packed, f"sales.csv.{suffix}"), FRAME)
    with pytest.raises(DataError, match=f"sales.csv.{suffix}"):
        read(packed[:-30], f"sales.csv.{suffix}")


def test_a_zip_archive_of_one_file_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "sales.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sales.csv", CLEAN)
    assert_same_rows(
        Dataset.from_files(tmp_path / "sales.zip", task="store", target="units"), FRAME
    )


EARLY = FRAME.assign(day=FRAME.day.clip(upper="2024-03-12"))
DEAR = FRAME.assign(unit_price=(FRAME.unit_price + 1000.001).round(3))


@pytest.mark.parametrize(
    ("content", "setting", "expected"),
    [
        (FRAME.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}, FRAME),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, FRAME),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, FRAME),
        (EARLY.to_csv(index=False, date_format="%d/%m/%Y"), {"date_format": "%d/%m/%Y"}, EARLY),
        (DEAR.to_csv(index=False, float_format="{:,}".format), {"thousands": ","}, DEAR),
    ],
    ids=["decimal", "cp1252", "utf-16", "dates", "thousands"],
)
def test_an_ambiguous_file_names_the_setting_that_reads_it(read, content, setting, expected):
    with pytest.raises(DataError, match=f"sales.csv.*set .*{next(iter(setting))}"):
        as_frame(read(content))
    assert_same_rows(read(content, **setting), expected)


@pytest.mark.parametrize(
    ("cell", "setting"), [("1.234", {"decimal": ","}), ("1,5", {"thousands": ","})]
)
def test_a_number_in_the_other_convention_is_never_misread(read, cell, setting):
    with pytest.raises(DataError, match=f"holds '{cell}'"):
        as_frame(read(f"store;x;units\n1;{cell};2\n", **setting))


def with_cell(row, column, cell):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = cell
    return frame.to_csv(index=False)


@pytest.mark.parametrize("row", [0, 59])
@pytest.mark.parametrize("column", ["visits", "units", "day"])
def test_one_stray_cell_is_an_error_naming_file_row_and_column(read, large, row, column):
    with pytest.raises(DataError, match=rf"'{column}' holds '12 kg' in row {row} of .*sales.csv"):
        as_frame(read(with_cell(row, column, "12 kg")))


def test_numbers_after_a_long_run_of_placeholders_are_no_category(read, large):
    text = FRAME.assign(visits=["?"] * 50 + list(range(10))).to_csv(index=False)
    with pytest.raises(DataError, match="null_values"):
        as_frame(read(text))
    assert as_frame(read(text, null_values=["?"])).visits.count() == 10


@pytest.mark.parametrize("cell", ["n/a", "NA", "", " ", "null", "#N/A"])
def test_a_marker_in_a_numeric_column_is_a_missing_value(read, cell):
    expected = FRAME.assign(visits=FRAME.visits.mask(FRAME.index == 7))
    assert_same_rows(read(with_cell(7, "visits", cell)), expected)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["1", "-2", "30"], [1, -2, 30]),
        (["1", "2.0", "3.0"], [1, 2, 3]),
        (["1", "01", "1.0"], ["1", "01", "1.0"]),
        ([2**53, 2**53 + 1, 2**63 - 1], [2**53, 2**53 + 1, 2**63 - 1]),
        ([10**30, 10**30 + 1, 1], [str(10**30), str(10**30 + 1), "1"]),
        (["NA", "EU", "null"], ["NA", "EU", "null"]),
    ],
)
def test_task_ids_stay_distinct_and_exact(read, large, ids, expected):
    # The ids that settle the type come last, far from the first range.
    data = read(FRAME.assign(store=[ids[0]] * 57 + ids).to_csv(index=False))
    assert MultiTaskPSVR(nu=1, lam=1).fit(data).tasks_.tolist() == sorted(expected)


@pytest.mark.parametrize("column", ["store", "units"])
def test_a_row_without_task_or_target_is_refused_or_counted(read, column):
    text = with_cell(9, column, None)
    with pytest.raises(DataError, match=rf"'{column}' has no value in row 9 of .*incomplete"):
        as_frame(read(text))
    data = read(text, incomplete="skip")
    assert (data.n_rows, list(data.set_aside.values())) == (59, [1])
    assert_same_rows(data, FRAME.drop(9))


def test_a_large_file_is_read_in_parallel_parts_on_a_cluster(read, large, client):
    data = read(CLEAN)
    assert len(data.parts) > 3
    assert not data.in_memory
    expected = MultiTaskPSVR(task_column="store").fit(FRAME.drop(columns="units"), FRAME.units)
    np.testing.assert_allclose(MultiTaskPSVR().fit(data).coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_ranges_never_split_a_quoted_cell(read, large, seed):
    rng = np.random.default_rng(seed)
    notes = ["plain", 'a "5" pipe', "two\nlines", "x\n1,2,3,north,2024-03-01,4\n" * 9 + "end"]
    frame = FRAME.assign(region=rng.choice(notes, len(FRAME)))
    assert_same_rows(read(frame.to_csv(index=False)), frame)


@pytest.mark.parametrize("line", ["Total", "1,2,3,north,2024-03-01,4,5"])
def test_an_uneven_row_is_an_error_and_never_taken_for_a_header(read, large, line):
    with pytest.raises(DataError, match=rf"row 60 of .*sales.csv has \d cells.*{line}"):
        read(CLEAN + line + "\n")


def test_booleans_are_numbers_and_kept_keys_stay_as_written(read):
    text = "store,open,key,units\n1,TRUE,007,1\n2,false,7,2\n"
    expected = {"store": [1, 2], "open": [1, 0], "key": ["007", "7"], "units": [1, 2]}
    assert_same_rows(read(text, keep="key"), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN.replace("store", "stor"), "no column 'store': did you mean 'stor'"),
        (CLEAN.replace("visits", "region"), "2 columns called 'region'"),
    ],
)
def test_a_bad_header_is_named(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("setting", [{"encoding": "utf-9"}, {"decimal": ";"}, {"delimiter": "::"}])
def test_a_bad_setting_is_named(read, setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        read(CLEAN, **setting)
