"""What goes wrong with a cluster."""

from mtl_dask.errors import MtlDaskError


class ClusterError(MtlDaskError):
    """A scheduler or worker is missing, lost or unfit for the work."""


def first_line(error: BaseException) -> str:
    """Libraries go on to quote their arguments, which may be secrets."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
