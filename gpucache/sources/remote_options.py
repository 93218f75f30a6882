"""Gives each protocol its own share of the user's storage options, on top of our time-outs."""

import inspect
from collections.abc import Mapping
from typing import Any

_ONLY_FOR_HTTP = ("headers", "cookies", "auth", "params", "proxy", "proxy_auth", "ssl", "allow_redirects")
_ALSO_FOR_HTTP = ("client_kwargs", "timeout", "block_size", "skip_instance_cache")


def options_for(protocol: str, given: Mapping[str, Any], timeout_seconds: float) -> dict[str, Any]:
    if protocol in ("http", "https"):
        return _for_http(given, timeout_seconds)
    if protocol in ("s3", "s3a"):
        options = {name: value for name, value in given.items() if name not in _ONLY_FOR_HTTP}
        time_outs = {"connect_timeout": timeout_seconds, "read_timeout": timeout_seconds}
        return {**options, "config_kwargs": {**time_outs, **given.get("config_kwargs", {})}}
    return dict(given)


def _for_http(given: Mapping[str, Any], timeout_seconds: float) -> dict[str, Any]:
    import aiohttp

    options = {name: value for name, value in given.items() if name in _ONLY_FOR_HTTP + _ALSO_FOR_HTTP}
    known = inspect.signature(aiohttp.ClientSession.__init__).parameters  # S3 has `client_kwargs` too
    client = {name: value for name, value in given.get("client_kwargs", {}).items() if name in known}
    timeout = aiohttp.ClientTimeout(sock_connect=timeout_seconds, sock_read=timeout_seconds)
    # A signed URL is valid only as it was spelled, so fsspec must not quote it anew.
    return {**options, "client_kwargs": {"timeout": timeout, **client}, "encoded": True}
