"""Builds an endpoint's TLS context from its certificate files, which are read once, at launch."""

from __future__ import annotations

import ssl
from pathlib import Path
from typing import NoReturn

from pyruntime.config.errors import ConfigError
from pyruntime.options.access import TLS_FILES, Tls


def server_context(endpoint: str, tls: Tls) -> ssl.SSLContext:
    """Raises ConfigError, which names the flag at fault."""
    protocol = "grpc" if endpoint == "grpc" else "http"
    flags = dict(zip(TLS_FILES, (tls.certificate, tls.key, tls.client_authorities), strict=True))
    given = {flag: f"--{protocol}-{flag}={path}" for flag, path in flags.items()}
    for flag, path in flags.items():
        try:
            if path is not None:
                Path(path).open("rb").close()  # OpenSSL would not say which file it missed
        except OSError as error:
            raise ConfigError(f"cannot read {given[flag]}: {error.strerror}") from None

    def refuse_passphrase() -> NoReturn:  # OpenSSL would ask for it at the terminal
        raise ConfigError(f"{given['server-key']} is encrypted; expected a key with no passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["h2" if endpoint == "grpc" else "http/1.1"])
    try:
        context.load_cert_chain(tls.certificate, tls.key, refuse_passphrase)
    except ssl.SSLError as error:
        files = f"{given['server-cert']} and {given['server-key']}"
        raise ConfigError(f"{files} are not a PEM certificate and its key: {error}") from None
    if tls.client_authorities is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate may be the root
        try:
            context.load_verify_locations(tls.client_authorities)
        except ssl.SSLError as error:
            raise ConfigError(f"{given['root-cert']} has no PEM certificate: {error}") from None
    return context
