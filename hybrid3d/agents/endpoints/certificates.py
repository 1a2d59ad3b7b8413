"""Spares each episode's new HTTP client the reading of the system's certificates.

That takes several times as long as all of an episode's requests, and blocks the other episodes.
"""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from httpx2._transports import default as transports


@contextmanager
def loading_certificates_once() -> Iterator[None]:
    """Let clients with default TLS settings share one context, which is as theirs would be."""
    create = transports.create_ssl_context
    contexts: dict[Any, ssl.SSLContext] = {}

    def shared(verify: Any = True, cert: Any = None, trust_env: bool = True) -> ssl.SSLContext:
        if verify is not True or cert:
            return create(verify=verify, cert=cert, trust_env=trust_env)
        source = trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        if source not in contexts:
            contexts[source] = create(trust_env=trust_env)
        return contexts[source]

    transports.create_ssl_context = shared
    try:
        yield
    finally:
        transports.create_ssl_context = create
