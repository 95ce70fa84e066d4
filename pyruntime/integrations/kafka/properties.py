"""Reads a file of librdkafka properties. No message quotes a line, which may hold a secret."""

from __future__ import annotations

import re
from typing import NamedTuple

from pyruntime.common.text_files import read_small_text
from pyruntime.config.errors import ConfigError

_MAX_BYTES = 1 << 20
_PROPERTY = re.compile(r"([a-z][a-z0-9._]*)\s*=\s*([^\0]*)")
_SECRET_NAME = re.compile(r"password|passphrase|secret|key\.pem|jaas|oauthbearer\.config")


class Property(NamedTuple):
    name: str
    value: str
    location: str  # FILE:LINE

    @property
    def is_secret(self) -> bool:
        return bool(self.value and _SECRET_NAME.search(self.name))


def read_properties(path: str) -> list[Property]:
    """Raises ConfigError."""
    try:
        if (text := read_small_text(path, _MAX_BYTES)) is None:
            raise ConfigError(f"{path}: it is over 1 MiB, so it is no file of Kafka properties")
    except OSError as error:
        raise ConfigError(f"{path}: cannot read --kafka-properties: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    properties = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if not line or line.startswith(("#", "!")):
            continue
        if not (match := _PROPERTY.fullmatch(line)):
            raise ConfigError(
                f"{path}:{number}: expected a librdkafka property on one line, "
                "such as security.protocol=SASL_SSL, or a comment that starts with #"
            )
        properties.append(Property(match[1], match[2], f"{path}:{number}"))
    return properties
