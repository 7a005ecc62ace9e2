"""S3's credentials, region and endpoint, as botocore resolves them. obstore reads no profiles."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from mtl_dask.errors import SettingsError, first_line

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
#: obstore reuses keys for no longer than this, so botocore decides when they are renewed.
_REUSED_FOR = timedelta(seconds=1)


@dataclass(frozen=True)
class Profile:
    """Only the name travels, so each node reads its own environment and files."""

    #: None leaves the choice to the environment.
    name: str | None

    def region(self) -> str | None:
        with _named_errors():
            return _session(self.name, _configuration()).get_config_variable("region")

    def endpoint(self, region: str | None) -> str | None:
        """None for Amazon's standard one, which obstore knows in all its styles of address."""
        with _named_errors():
            endpoint = _endpoint(self.name, region, _configuration())
        standard = ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com")
        return None if endpoint in standard else endpoint

    def credentials(self) -> dict[str, Any]:
        """As obstore asks of a credential provider."""
        with _named_errors():
            found = _session(self.name, _configuration()).get_credentials()
            if found is None:
                raise SettingsError(
                    "found no AWS credentials: give keys or a profile, "
                    "or the storage option skip_signature for a public bucket"
                )
            keys = found.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _REUSED_FOR,
        }


@contextmanager
def _named_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise SettingsError(f"cannot use the AWS settings: {first_line(error)}") from None


def _configuration() -> tuple[object, ...]:
    """Changes when a user logs in again or sets a variable, which a session would not notice."""
    variables = [(name, os.environ[name]) for name in os.environ if name.startswith("AWS_")]
    paths = [Path(os.environ.get(name, usual)).expanduser() for name, usual in _FILES.items()]
    times = [path.stat().st_mtime_ns for path in paths if os.access(path, os.R_OK)]
    return *variables, *times


@lru_cache(maxsize=8)
def _session(profile: str | None, configuration: object) -> Any:
    from botocore.session import Session

    return Session(profile=profile)


@lru_cache(maxsize=8)
def _endpoint(profile: str | None, region: str | None, configuration: object) -> str:
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    # Unsigned, it looks for no credentials. The session is its own, as threads cannot share one.
    config = Config(signature_version=UNSIGNED)
    return Session(profile=profile).create_client("s3", region, config=config).meta.endpoint_url
