"""Try again after the passing errors of a network file system.

obstore does so for object stores, request by request. Dask's own retries do not wait, and would
also repeat work that bad data makes fail every time.
"""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

#: The seconds before each new attempt.
PAUSES = (0.2, 2.0, 10.0)
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET, errno.EAGAIN}


def retrying(work: Callable[[], Result]) -> Result:
    for pause in PAUSES:
        try:
            return work()
        except Exception as error:
            if not _may_pass(error):
                raise
        time.sleep(pause)
    return work()


def _may_pass(error: BaseException | None) -> bool:
    """Readers wrap the system's errors in ones that name the file."""
    if error is None:
        return False
    return (isinstance(error, OSError) and error.errno in _PASSING) or _may_pass(error.__cause__)
