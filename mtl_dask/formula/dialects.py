"""Where the databases differ, in what a formula needs of them."""

from typing import NamedTuple

_SPACES = r"[\p{Z}\t-\r\x1c-\x1f\x85]+"
_EPOCH_SECONDS = "ROUND(CAST(EXTRACT(EPOCH FROM {0}) * 1000000 AS DOUBLE PRECISION))"


class Dialect(NamedTuple):
    #: Microseconds since 1970 of a timestamp, and the timestamp that a zone's clock shows.
    microseconds: str
    in_zone: str
    double: str = "DOUBLE"
    text: str = "TEXT"
    timestamp: str = "TIMESTAMP"
    nan_as_null: str = "NULLIF({0}, CAST('NaN' AS {d.double}))"
    log10: str = "LOG10("
    iso_week: str = "WEEK"
    day_of_year: str = "DOY"
    #: Composes Unicode, where the database can.
    composed: str = "{0}"
    spaces: str = _SPACES
    replace_all: str = "REGEXP_REPLACE({0}, {1}, {2})"
    group_mark: str = "\\"
    #: Leaves columns out of a star. Without it, the input's row is carried as one value.
    exclude: str | None = "EXCEPT"
    #: Whether the result is put back in the order in which the input was read.
    keeps_order: bool = False
    #: Stops the planner from writing a subquery's expressions out at each of their uses.
    fence: str = ""
    most_columns: int = 10_000


DIALECTS = {
    "duckdb": Dialect(
        "CAST(EPOCH_US({0}) AS DOUBLE)",
        "(CAST({0} AS TIMESTAMPTZ) AT TIME ZONE {1})",
        composed="NFC_NORMALIZE({0})",
        replace_all="REGEXP_REPLACE({0}, {1}, {2}, 'g')",
        exclude="EXCLUDE",
        keeps_order=True,
    ),
    "postgres": Dialect(
        _EPOCH_SECONDS,
        "(CAST({0} AS TIMESTAMPTZ) AT TIME ZONE {1})",
        double="DOUBLE PRECISION",
        composed="NORMALIZE({0}, NFC)",
        spaces=r"[\t-\r\u001c-\u0020\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]+",
        replace_all="REGEXP_REPLACE({0}, {1}, {2}, 'g')",
        exclude=None,
        keeps_order=True,
        fence="\n  OFFSET 0",
        most_columns=1600,
    ),
    "bigquery": Dialect(
        "CAST(DATETIME_DIFF({0}, DATETIME '1970-01-01', MICROSECOND) AS FLOAT64)",
        "DATETIME({0}, {1})",
        double="FLOAT64",
        text="STRING",
        timestamp="DATETIME",
        nan_as_null="IF(IS_NAN({0}), NULL, {0})",
        iso_week="ISOWEEK",
        day_of_year="DAYOFYEAR",
        composed="NORMALIZE({0}, NFC)",
    ),
    "snowflake": Dialect(
        "CAST(DATE_PART(EPOCH_MICROSECOND, {0}) AS DOUBLE)",
        "CAST(CONVERT_TIMEZONE({1}, {0}) AS TIMESTAMP_NTZ)",
        timestamp="TIMESTAMP_NTZ",
        log10="LOG(10, ",
        iso_week="WEEKISO",
        day_of_year="DAYOFYEAR",
        spaces=r"\s+",
        exclude="EXCLUDE",
    ),
    "databricks": Dialect(
        "CAST(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', {0}) AS DOUBLE)",
        "CONVERT_TIMEZONE({1}, CAST({0} AS TIMESTAMP_NTZ))",
        text="STRING",
        timestamp="TIMESTAMP_NTZ",
        group_mark="$",
    ),
}
