"""Fetches a sample by URL, with a timeout, retries, a size limit, a checksum and a cache."""

import contextlib
import hashlib
import os
import time
from pathlib import Path
from urllib.parse import urlsplit

import requests

from shardparity.config.samples import SampleSource
from shardparity.system.errors import UsageError
from shardparity.system.files import write_atomically
from shardparity.system.retries import attempts

_WORTH_RETRYING = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE_SECONDS = 0.25


def fetch(source: SampleSource) -> bytes:
    url = source.url or ""
    cached = _cache_folder() / hashlib.sha256(url.encode()).hexdigest()
    if cached.is_file() and cached.stat().st_size <= source.max_bytes:
        data = cached.read_bytes()
        if source.sha256 in (None, hashlib.sha256(data).hexdigest()):
            return data
    data = _download(url, source)
    if source.sha256 not in (None, digest := hashlib.sha256(data).hexdigest()):
        raise UsageError(f"{shown(url)} has the sha256 {digest}, not {source.sha256}; correct the URL or the checksum")
    # A cache that cannot be written costs only the next download.
    with contextlib.suppress(OSError):
        write_atomically(cached, data)
    return data


def shown(url: str) -> str:
    """The URL without its login and query, which may hold secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _cache_folder() -> Path:
    if own := os.environ.get("SHARDPARITY_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardparity"


def _download(url: str, source: SampleSource) -> bytes:
    cause = ""
    for _ in attempts(source.retries, _FIRST_PAUSE_SECONDS):
        try:
            return _attempt(url, source)
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 0
            cause = f"the server answered {status}"
            if status not in _WORTH_RETRYING:
                break
        except requests.Timeout:
            cause = f"it took longer than {source.timeout:g} s"
        except requests.RequestException as error:
            cause = f"the transfer failed ({type(error).__name__})"
    raise UsageError(f"cannot fetch {shown(url)}: {cause}; check the URL, or raise timeout or retries")


def _attempt(url: str, source: SampleSource) -> bytes:
    deadline = time.monotonic() + source.timeout
    data = bytearray()
    with requests.get(url, stream=True, timeout=source.timeout) as response:
        response.raise_for_status()
        for chunk in response.iter_content(2**14):
            data += chunk
            if len(data) > source.max_bytes:
                raise UsageError(f"{shown(url)} is larger than {source.max_bytes} bytes; raise max_bytes to allow it")
            # requests bounds only the silence between two reads.
            if time.monotonic() > deadline:
                raise requests.Timeout
    return bytes(data)
