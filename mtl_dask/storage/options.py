"""Storage options, as users have them for obstore, s3fs or deltalake, as obstore's arguments."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from dask.utils import parse_timedelta

from mtl_dask.errors import SettingsError
from mtl_dask.storage.aws import Profile

_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
}
#: Of the HTTP client. obstore panics if they are not under `client_options`.
_CLIENT_NAMES = {
    *("allow_http", "allow_invalid_certificates", "default_content_type", "user_agent"),
    *("timeout", "connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    *("http1_only", "http2_only"),
}
#: With any of these options, obstore finds the credentials itself.
_OWN_CREDENTIALS = (
    *("access_key_id", "credential_provider", "web_identity_token_file", "metadata_endpoint"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
)


def client_arguments(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `obstore.store.from_url`."""
    given = dict(options)
    for nested in ("config", "client_kwargs"):
        given |= given.pop(nested, None) or {}
    given = {name.lower(): value for name, value in given.items() if value is not None}
    if url.startswith(("s3://", "s3a://")):
        given = _for_s3(given)

    client = {name: given.pop(name) for name in _CLIENT_NAMES & given.keys()}
    client |= given.pop("client_options", {})
    if str(given.get("endpoint")).startswith("http://"):
        client.setdefault("allow_http", os.environ.get("AWS_ALLOW_HTTP") or True)
    if client:
        given["client_options"] = _with_durations(client, texts=False)
    if "retry_config" in given:
        given["retry_config"] = _with_durations(given["retry_config"], texts=True)
    return given


def _for_s3(options: Mapping[str, Any]) -> dict[str, Any]:
    short = {name.removeprefix("aws_"): value for name, value in options.items()}
    given = {_S3_NAMES.get(name, name): value for name, value in short.items()}
    profile = Profile(given.pop("profile", None))
    # AWS_REGION and AWS_ENDPOINT are obstore's variables, which botocore does not read.
    region = given.get("region") or os.environ.get("AWS_REGION") or profile.region()
    endpoint = given.get("endpoint") or os.environ.get("AWS_ENDPOINT") or profile.endpoint(region)
    if region:
        given["region"] = region
    if endpoint:
        _require_no_other_endpoint(endpoint)
        given["endpoint"] = endpoint
    unsigned = given.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))
    if str(unsigned).lower() in ("true", "1") or any(map(given.get, _OWN_CREDENTIALS)):
        return given
    # Asked now, so that a problem is named here and not from within a request.
    profile.credentials()
    return given | {"credential_provider": profile.credentials}


def _require_no_other_endpoint(endpoint: str) -> None:
    """obstore lets this one variable override any argument, and requests would go astray."""
    overriding = os.environ.get("AWS_ENDPOINT_URL_S3")
    if overriding and overriding.rstrip("/") != endpoint.rstrip("/"):
        raise SettingsError(
            "AWS_ENDPOINT_URL_S3 names another endpoint than the other settings do: unset it"
        )


def _with_durations(settings: Mapping[str, Any], *, texts: bool) -> dict[str, Any]:
    """YAML has no timedelta, so seconds stand for one, as do `texts` such as "2m"."""
    converted = dict(settings)
    for name, value in settings.items():
        if isinstance(value, Mapping):
            converted[name] = _with_durations(value, texts=texts)
        elif name.endswith(("timeout", "_backoff")) and (texts or isinstance(value, int | float)):
            converted[name] = timedelta(seconds=parse_timedelta(value))
    return converted


def redacted(text: str, options: Mapping[str, Any]) -> str:
    """obstore quotes a value that it cannot use, and any but a plain address may be a secret."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            text = redacted(text, value)
        elif isinstance(value, str) and value and ("endpoint" not in name.lower() or "@" in value):
            text = text.replace(value, f"<{name}>")
    return text
