"""Errors that name their cause in one line, which the command line prints as they are."""

#: In characters.
LONGEST_MESSAGE = 2000


class MtlDaskError(Exception):
    """Something that the user can put right."""


class DataError(MtlDaskError, ValueError):
    """The data cannot be used as it is."""


class NoRowsError(DataError):
    """There are no rows to work on."""


class MissingColumnError(DataError):
    """The data lacks a column that was asked for."""


class ColumnTypeError(DataError):
    """A column holds another kind of value than a model was fitted on."""


class MissingValueError(DataError):
    """A number is NaN where none may be missing."""


class SettingsError(MtlDaskError, ValueError):
    """A parameter, flag or pipeline key is wrong."""


class LimitError(MtlDaskError, MemoryError):
    """The work is past a stated limit, or would not fit in memory."""


class StorageError(MtlDaskError, OSError):
    """Something stored is missing, damaged, in the way or of an unknown format."""


class LockedError(MtlDaskError):
    """Another run is using the work directory."""


class ClusterError(MtlDaskError):
    """A scheduler or worker is missing, lost or unfit for the work."""


class NewTaskWarning(UserWarning):
    """Rows of tasks that were not in the training data got the shared model."""


class NewLevelWarning(UserWarning):
    """Rows with a level that was not in training got a category's mean, or no group effect."""


class FarOutWarning(UserWarning):
    """Under a log link, rows would have got means far beyond all of training, and were bounded."""


class NoTimeWarning(UserWarning):
    """Rows came without the model's time column, and were taken to be of the next period."""


class StaleModelWarning(UserWarning):
    """A scorer could not read the model that it follows, and keeps the one that it has."""


class SkippedFileWarning(UserWarning):
    """A folder holds files that may be data, but were not read."""


def first_line(error: BaseException) -> str:
    """Libraries go on to quote their arguments, which may be secrets."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_rows(count: int) -> None:
    if not count:
        raise NoRowsError("found 0 sample(s): the data is empty, or every weight is zero")


def one_line(error: BaseException) -> str:
    return printable(str(error)) or type(error).__name__


def printable(text: str) -> str:
    """One short line that is safe in a terminal or a variable, whatever data it quotes."""
    text = " ".join(text.split())
    if len(text) > LONGEST_MESSAGE:
        # The place comes first and the remedy last.
        text = f"{text[: LONGEST_MESSAGE // 2]} … {text[-LONGEST_MESSAGE // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def require_known_format(place: object, kind: str, found: int, known: int, writer: str) -> None:
    """Refuse what a later release stored. `writer` is that release."""
    if found > known:
        raise StorageError(
            f"{place} is in {kind} {found}, and this release reads up to {known}: "
            f"upgrade mtl-dask to {writer} or later"
        )


def require_intact(place: object, found: object, expected: object) -> None:
    """Compare checksums."""
    if found != expected:
        raise StorageError(f"{place} is damaged: its checksum differs")
