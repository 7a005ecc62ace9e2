"""An object store's address, in which keys stand as they are written, and the URL that means it."""

import re
from urllib.parse import quote

from mtl_dask.errors import SettingsError

_AZURE = re.compile(r"(?:abfss?|wasbs?|az)://(?P<container>[\w$-]+)@(?P<account>[\w.-]+)(?=/|$)")
_SECRET_QUERY = re.compile(r"\?(.*&)?[\w-]*(sig|key|secret|token|credential|pass)[\w-]*=", re.I)
_WEB = ("http", "https")


def require_no_credentials(address: str) -> None:
    """An address is shown in logs and kept in records."""
    scheme, host, key = _parts(address)
    # A secret key may hold a slash, which would end the host before its "@".
    has_user = ("@" in host and not _AZURE.match(address)) or (":" in host and "@" in key)
    has_query = re.search(r"\?[\w-]+=", address) if scheme in _WEB else None
    if has_user or has_query or _SECRET_QUERY.search(address):
        raise SettingsError("give credentials in the environment or as storage options")


def as_url(address: str) -> str:
    """A URL would end at a key's # or ?, and decode its %. A web address is encoded already."""
    scheme, host, key = _parts(address)
    if azure := _AZURE.match(address):
        scheme = "abfss"
        host += "" if "." in azure["account"] else ".dfs.core.windows.net"
    return f"{scheme}://{host}/{quote(key, safe='/=%' if scheme in _WEB else '/=')}"


def _parts(address: str) -> tuple[str, str, str]:
    scheme, _, rest = address.partition("://")
    host, _, key = rest.partition("/")
    return scheme, host, key
