"""Fetches an image's URL, within a limit of time and one of size."""

import time
from functools import cache
from typing import Any

from hybrid3d.errors import InputError
from hybrid3d.vision.decoding import MAX_FILE_BYTES

TIMEOUT_S = 30


@cache
def _client() -> Any:
    import httpx2

    return httpx2.Client(follow_redirects=True, headers={"User-Agent": "hybrid3d"})


def download(where: str, url: str) -> bytes:
    """Return what is at a URL. No error repeats the URL, since it may hold a key."""
    import httpx2

    deadline = time.monotonic() + TIMEOUT_S
    content = bytearray()
    try:
        with _client().stream("GET", url, timeout=TIMEOUT_S) as response:
            if not response.is_success:
                raise InputError(f"{where}: its URL answers with status {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_FILE_BYTES:
                    raise InputError(f"{where} is larger than {MAX_FILE_BYTES // 2**20} MiB")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("")
    except httpx2.TimeoutException:
        raise InputError(f"{where}: its URL takes over {TIMEOUT_S} s to fetch") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise InputError(f"{where}: its URL cannot be fetched ({type(error).__name__})") from None
    return bytes(content)
