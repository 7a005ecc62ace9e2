"""Where the databases differ, in what a formula needs of them."""

from typing import NamedTuple

_SPACES = r"[\p{Z}\t-\r\x1c-\x1f\x85]+"
_OTHER_SPACES = r"\u001c-\u0020\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_EPOCH_SECONDS = "ROUND(CAST(EXTRACT(EPOCH FROM {0}) * 1000000 AS DOUBLE PRECISION))"
_AT_TIME_ZONE = "(CAST({0} AS TIMESTAMPTZ) AT TIME ZONE {1})"
# Spark subtracts and converts times by way of the session's zone, whose clock may skip an hour.
_SPARK_MICROSECONDS = (
    "(UNIX_DATE(CAST({0} AS DATE)) * 86400e6 + HOUR({0}) * 3600e6 + MINUTE({0}) * 60e6"
    " + CAST(EXTRACT(SECOND FROM {0}) * 1000000 AS DOUBLE))"
)
_SPARK_IN_ZONE = (
    "CONVERT_TIMEZONE('UTC', {1}, TIMESTAMP_NTZ '1970-01-01'"
    " + MAKE_DT_INTERVAL(0, 0, 0, CAST(UNIX_MICROS({0}) AS DECIMAL(18)) * 0.000001))"
)
# Spark writes 5.0E-4 and 5.0E-5, where Python writes 0.0005 and 5e-05.
_SPARK_FRACTION_TEXT = (
    "CASE WHEN ABS({0}) BETWEEN 1e-4 AND 1e16"
    " THEN TRIM(TRAILING '0' FROM CAST(CAST({0} AS DECIMAL(38, 21)) AS STRING))"
    " ELSE REGEXP_REPLACE(REGEXP_REPLACE(CAST({0} AS STRING), '-([0-9])$', '-0$1'),"
    " '([.]0)?E', 'e') END"
)


class Dialect(NamedTuple):
    #: Microseconds since 1970 of a timestamp, and the timestamp that a zone's clock shows.
    microseconds: str
    in_zone: str
    #: Whether a column of any type is one of floats, and its value if it is.
    is_float: str
    float_value: str = "CAST(CAST({0} AS {d.text}) AS {d.double})"
    #: A float that is not whole, as Python writes it.
    fraction_text: str = "CAST({0} AS {d.text})"
    double: str = "DOUBLE"
    integer: str = "INT"
    big_integer: str = "BIGINT"
    text: str = "TEXT"
    timestamp: str = "TIMESTAMP"
    #: Makes a double of a number that is written with an exponent.
    constant: str = "{0}"
    nan_as_null: str = "NULLIF({0}, CAST('NaN' AS {d.double}))"
    log10: str = "LOG10("
    iso_week: str = "WEEK"
    day_of_year: str = "DOY"
    #: Composes Unicode, where the database can.
    composed: str | None = None
    #: A pattern for white space.
    spaces: str = _SPACES
    replace_all: str = "REGEXP_REPLACE({0}, {1}, {2})"
    group_mark: str = "\\"
    #: A pattern for what a column's name cannot hold.
    not_in_names: str | None = None
    #: Whether a name without quotes stands for its upper case.
    upper_case: bool = False
    #: Whether ${name} is replaced by a setting, even between quotes.
    substitutes_variables: bool = False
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
        _AT_TIME_ZONE,
        "TYPEOF({0}) IN ('FLOAT', 'DOUBLE')",
        composed="NFC_NORMALIZE({0})",
        replace_all="REGEXP_REPLACE({0}, {1}, {2}, 'g')",
        exclude="EXCLUDE",
        keeps_order=True,
    ),
    "postgres": Dialect(
        _EPOCH_SECONDS,
        _AT_TIME_ZONE,
        "PG_TYPEOF({0}) IN (REGTYPE 'float4', REGTYPE 'float8')",
        double="DOUBLE PRECISION",
        constant="{0}::FLOAT8",
        composed="NORMALIZE({0}, NFC)",
        spaces=rf"[\t-\r{_OTHER_SPACES}]+",
        replace_all="REGEXP_REPLACE({0}, {1}, {2}, 'g')",
        exclude=None,
        keeps_order=True,
        fence="\n  OFFSET 0",
        most_columns=1600,
    ),
    "bigquery": Dialect(
        "CAST(DATETIME_DIFF({0}, DATETIME '1970-01-01', MICROSECOND) AS FLOAT64)",
        "DATETIME({0}, {1})",
        "TYPEOF({0}) IN ('FLOAT64', 'DOUBLE')",
        double="FLOAT64",
        integer="INT64",
        big_integer="INT64",
        text="STRING",
        timestamp="DATETIME",
        nan_as_null="IF(IS_NAN({0}), NULL, {0})",
        iso_week="ISOWEEK",
        day_of_year="DAYOFYEAR",
        composed="NORMALIZE({0}, NFC)",
        not_in_names=r"""[!"$()*,./;?@\[\\\]^`{}~]""",
    ),
    "snowflake": Dialect(
        "CAST(DATE_PART(EPOCH_MICROSECOND, {0}) AS DOUBLE)",
        "CAST(CONVERT_TIMEZONE({1}, {0}) AS TIMESTAMP_NTZ)",
        "SYSTEM$TYPEOF({0}) LIKE 'FLOAT%'",
        float_value="AS_DOUBLE(TO_VARIANT({0}))",
        timestamp="TIMESTAMP_NTZ",
        constant="{0}::DOUBLE",
        log10="LOG(10, ",
        iso_week="WEEKISO",
        day_of_year="DAYOFYEAR",
        # Its patterns have no escapes for these, so the characters stand for themselves.
        spaces=f"[\t-\r{_OTHER_SPACES.encode().decode('unicode_escape')}]+",
        upper_case=True,
        exclude="EXCLUDE",
    ),
    "databricks": Dialect(
        _SPARK_MICROSECONDS,
        _SPARK_IN_ZONE,
        "TYPEOF({0}) IN ('float', 'double')",
        fraction_text=_SPARK_FRACTION_TEXT,
        text="STRING",
        timestamp="TIMESTAMP_NTZ",
        group_mark="$",
        substitutes_variables=True,
    ),
}
