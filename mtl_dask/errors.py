"""Errors that name their cause in one line, which the command line prints as they are."""


class MtlDaskError(Exception):
    """Something that the user can put right."""


class DataError(MtlDaskError, ValueError):
    """The data cannot be used as it is."""


class NoRowsError(DataError):
    """There are no rows to work on."""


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


class NewTaskWarning(UserWarning):
    """Rows of tasks that were not in the training data got the shared model."""
