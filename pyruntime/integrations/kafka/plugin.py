"""Starts and stops the Kafka frontend with the server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyruntime.common.extras import from_extra
from pyruntime.config.errors import ConfigError
from pyruntime.integrations.seldon.plugin import SeldonPlugin
from pyruntime.plugins import Plugin

if TYPE_CHECKING:
    from pyruntime.integrations.kafka.frontend import KafkaFrontend
    from pyruntime.service import Service


class KafkaPlugin(Plugin):
    _frontend: KafkaFrontend | None = None

    def open(self, service: Service, plugins: Sequence[Plugin]) -> None:
        """It waits for no broker."""
        try:
            import confluent_kafka  # noqa: F401
        except ImportError:
            raise ConfigError(
                f"--kafka-bootstrap-servers needs confluent-kafka, {from_extra('kafka')}"
            ) from None
        from pyruntime.integrations.kafka.frontend import KafkaFrontend

        self._frontend = KafkaFrontend(self.options, service.engine, service.repository)
        [seldon] = (one for one in plugins if isinstance(one, SeldonPlugin))
        seldon.settings.topics = self._frontend.callbacks

    def start(self) -> None:
        if self._frontend:
            self._frontend.start()

    async def drain(self, timeout_s: float) -> None:
        if self._frontend:
            await self._frontend.stop_pipelines(timeout_s)

    async def stop(self) -> None:
        if self._frontend:
            await self._frontend.stop_steps()

    async def close(self) -> None:
        if self._frontend:
            await self._frontend.close()
