"""The profiles of the AWS command line, which obstore does not read."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from mtl_dask.errors import SettingsError, first_line

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
#: botocore renews credentials that have less than this left.
_VALID_FOR = timedelta(minutes=10)


@dataclass(frozen=True)
class Profile:
    """A credential provider for obstore. Only the name travels: each node reads its own files."""

    name: str

    def settings(self) -> dict[str, Any]:
        return dict(_session(self.name, _file_times()).get_scoped_config())

    def __call__(self) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            if (found := _session(self.name, _file_times()).get_credentials()) is None:
                raise SettingsError(f"the AWS profile {self.name!r} has no credentials")
            keys = found.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            problem = first_line(error)
            raise SettingsError(f"cannot use the AWS profile {self.name!r}: {problem}") from None
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _VALID_FOR,
        }


def ambient_profile() -> Profile | None:
    """The profile that the AWS command line would take its credentials from, if any."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        return None
    if name := os.environ.get("AWS_PROFILE"):
        return Profile(name)
    if (times := _file_times()) and "default" in _session(None, times).available_profiles:
        return Profile("default")
    return None


def _file_times() -> tuple[tuple[Path, int], ...]:
    paths = (Path(os.environ.get(name, usual)).expanduser() for name, usual in _FILES.items())
    return tuple((path, path.stat().st_mtime_ns) for path in paths if os.access(path, os.R_OK))


@lru_cache(maxsize=8)
def _session(name: str | None, file_times: object) -> Any:
    """Kept until the files change, as they do when a user logs in again."""
    import botocore.session

    return botocore.session.Session(profile=name)
