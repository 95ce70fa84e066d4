"""Seldon's pipelines and models on their Kafka topics. Only `open_kafka` needs the extra."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyruntime.common.extras import from_extra
from pyruntime.config.errors import ConfigError

if TYPE_CHECKING:
    from pyruntime.integrations.kafka.frontend import Kafka
    from pyruntime.options import Options
    from pyruntime.service import Service


def open_kafka(options: Options, service: Service) -> Kafka:
    """Before the models load. It waits for no broker. Raises ConfigError."""
    try:
        import confluent_kafka  # noqa: F401
    except ImportError:
        raise ConfigError(
            f"--kafka-bootstrap-servers needs confluent-kafka, {from_extra('kafka')}"
        ) from None
    from pyruntime.integrations.kafka.frontend import Kafka

    return Kafka(options, service.engine, service.repository)
