"""Runs a server: opens the endpoints, loads the models, serves, and shuts down gracefully.

Both `pyruntime serve` (serve.py) and the embedded `pyruntime.Server` call `run`.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from pyruntime import _core
from pyruntime._core import Model, Phase
from pyruntime.config.errors import ConfigError
from pyruntime.frontends.listener import Listener
from pyruntime.frontends.port import Endpoint, Port, PortError
from pyruntime.options.fields import Address, Options
from pyruntime.plugins import Plugin, load_plugins, manifest_kinds
from pyruntime.repository.catalog import Entry, State
from pyruntime.repository.manager import Repository
from pyruntime.repository.sources.stores import Stores
from pyruntime.service import Service
from pyruntime.shutdown import StopRequests
from pyruntime.supervisor.runtime import Runtime
from pyruntime.telemetry import startup
from pyruntime.telemetry.tracing.tracer import TracingError

log = logging.getLogger("pyruntime")

# Also how long the other models may go on loading after a failure, so one message lists them all.
_PROGRESS_INTERVAL_S = 5.0
_DRAIN_RESERVE_S = 5.0  # of the exit timeout, which the wait for sequences leaves for the rest


class StartError(Exception):
    """A model that the server needs did not load."""


class ServerHooks(Protocol):
    """How the command, or the program that embeds the server, learns of its progress."""

    def on_loaded(self) -> None:
        """The models have loaded, and no request has been served yet."""

    def on_serving(self, service: Service, endpoints: Sequence[Endpoint]) -> None: ...

    def on_failure(self, error: Exception) -> None:
        """The server cannot start, and the error's text says why."""

    def on_stopping(self, seconds: float) -> None:
        """The endpoints are about to close, and the server has this long to end."""


async def run(options: Options, runtime: Runtime, stops: StopRequests, hooks: ServerHooks) -> bool:
    """Serves until asked to stop, and closes the runtime. Returns whether it ended cleanly."""
    async with contextlib.AsyncExitStack() as at_exit:
        at_exit.push_async_callback(runtime.close)
        if options.without_effect:
            log.warning("these have no effect here: %s", " ".join(options.without_effect))
        if options.cache_bytes:
            runtime.engine.open_cache(options.cache_bytes)
        runtime.engine.phase = Phase.STARTING
        plugins = load_plugins(options)
        repository = Repository(
            runtime, options, Stores(options.repository, manifest_kinds(plugins))
        )
        endpoints: list[Endpoint] = []
        is_clean = True
        left_s: float = options.exit_timeout_s
        try:
            service = Service(options, runtime, repository)
            at_exit.callback(service.close)
            service.tracing.check()
            at_exit.push_async_callback(service.tracing.close)
            endpoints = _reserve_endpoints(options, service, plugins)
            for endpoint in endpoints:
                at_exit.push_async_callback(endpoint.close)
            for plugin in plugins:
                at_exit.push_async_callback(plugin.close)
                plugin.open(service, plugins)
            service.tracing.start()
            # A shared port waits, or it would take connections from a server that is ready.
            await _open(one for one in endpoints if not one.port.address.is_shared)
            if await stops.race(_load_models(repository, options)):
                hooks.on_loaded()
                for plugin in plugins:
                    plugin.start()
                runtime.engine.phase = Phase.SERVING
                await _open(one for one in endpoints if one.port.address.is_shared)
                _log_started(endpoints, repository)
                hooks.on_serving(service, endpoints)
                await stops.wait()
                runtime.engine.phase = Phase.LEAVING
                if options.exit_delay_s:
                    log.info("serving for %d s more (--exit-delay-secs)", options.exit_delay_s)
                    await stops.race(asyncio.sleep(options.exit_delay_s))
                runtime.engine.phase = Phase.STOPPING
                repository.send_batches()
                if any(one.port.endpoint != "metrics" for one in endpoints):
                    left_s -= await _await_sequences(repository, stops, left_s)
            hooks.on_stopping(left_s)
        except (ConfigError, PortError, StartError, TracingError) as error:
            hooks.on_failure(error)
            is_clean = False
        if not await stops.race(_stop(endpoints, repository, plugins, left_s), left_s):
            log.critical(
                "stopped before every request was answered and every model unloaded "
                "(--exit-timeout-secs is %d)",
                options.exit_timeout_s,
            )
            is_clean = False
    return is_clean


async def _load_models(repository: Repository, options: Options) -> None:
    for location in options.repository.locations:
        log.info("loading the models in %s", location)
    for path in options.repository.graph_paths:
        log.info("loading the manifests in %s", path)
    began = time.monotonic()
    loading = asyncio.create_task(repository.load())
    try:
        while True:
            done, _ = await asyncio.wait([loading], timeout=_PROGRESS_INTERVAL_S)
            if done:
                loading.result()
            if options.exits_on_error and (failed := _failed(repository)):
                raise StartError(startup.load_failures(failed))
            if done:
                return
            log.info("%s", startup.progress(repository.catalog, time.monotonic() - began))
    finally:
        loading.cancel()
        await asyncio.wait([loading])


async def _open(endpoints: Iterable[Endpoint]) -> None:
    # grpcio takes a while to start, and HTTP must not say meanwhile that the server is ready.
    for endpoint in sorted(endpoints, key=lambda one: one.port.endpoint != "grpc"):
        await endpoint.start()


def _log_started(endpoints: Sequence[Endpoint], repository: Repository) -> None:
    ports = [endpoint.port for endpoint in endpoints]
    log.info("%s", startup.summary(repository.catalog, ports))
    for port in ports:
        log.info("%s", startup.started(port))


async def _await_sequences(repository: Repository, stops: StopRequests, timeout_s: float) -> float:
    """The endpoints stay open for the rest of the open sequences. Returns the time that it took."""
    if not (models := repository.with_open_sequences()):
        return 0
    began = time.monotonic()
    log.info("waiting for the open sequences of %s; another signal ends them", _listed(models))
    await stops.race(
        repository.wait_for_sequences(), timeout_s - min(_DRAIN_RESERVE_S, timeout_s / 2)
    )
    if models := repository.with_open_sequences():
        log.warning("ending the open sequences of %s", _listed(models))
    return min(time.monotonic() - began, timeout_s)


def _listed(models: Iterable[Model]) -> str:
    return ", ".join(map(repr, sorted({model.name for model in models})))


async def _stop(
    endpoints: Sequence[Endpoint], repository: Repository, plugins: Sequence[Plugin], left_s: float
) -> None:
    repository.abandon_sequences()
    await asyncio.gather(
        *(endpoint.drain() for endpoint in endpoints), *(plugin.drain(left_s) for plugin in plugins)
    )
    for plugin in plugins:
        await plugin.stop()
    await repository.unload()


def _failed(repository: Repository) -> list[Entry]:
    return [entry for entry in repository.catalog.values() if entry.state is State.UNAVAILABLE]


def _reserve_endpoints(
    options: Options, service: Service, plugins: Sequence[Plugin]
) -> list[Endpoint]:
    """Binds the ports, or raises PortError or ConfigError. None serves until it is started.

    Each kind of endpoint imports its code only if it is enabled.
    """
    factories: dict[Address | None, Callable[[Port, Options, Service], Endpoint]] = {
        options.http: partial(_http_endpoint, plugins, None),
        options.grpc: _grpc_endpoint,
        options.metrics: _metrics_endpoint,
    }
    factories |= {plugin.address(): partial(_http_endpoint, plugins, plugin) for plugin in plugins}
    endpoints = []
    with contextlib.ExitStack() as on_error:
        for address, create in factories.items():
            if address is not None:
                port = Port(address)
                on_error.callback(port.release)
                endpoints.append(create(port, options, service.for_endpoint(port.is_loopback)))
        on_error.pop_all()
    return endpoints


def _http_endpoint(
    plugins: Sequence[Plugin],
    owner: Plugin | None,
    port: Port,
    options: Options,
    service: Service,
) -> Endpoint:
    from pyruntime.frontends.http.connection import http_listener
    from pyruntime.frontends.http.routes import inference_routes

    routes = inference_routes(service, [r for one in plugins for r in one.routes(service, port)])
    if owner is not None:
        return owner.endpoint(port, service, routes)
    forwarded = options.http_forward_pattern
    return http_listener(port, options, service, routes, forwarded, serves_inference=True)


def _grpc_endpoint(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.grpc.methods import Methods

    methods = Methods(service, port.address.restrictions, options.grpc_forward_pattern)
    if options.grpc_transport == "native":
        if hasattr(_core, "GrpcSession"):
            from pyruntime.frontends.grpc.native import GrpcConnection

            return Listener(port, partial(GrpcConnection, methods, options))
        log.warning(
            "pyruntime was built without libnghttp2, so the slower grpcio serves gRPC; install "
            "libnghttp2-dev (libnghttp2-devel on Fedora) and then reinstall pyruntime"
        )
    from pyruntime.frontends.grpc.grpcio import GrpcioEndpoint

    return GrpcioEndpoint(port, methods, options)


def _metrics_endpoint(port: Port, options: Options, service: Service) -> Endpoint:
    from pyruntime.frontends.http.connection import http_listener
    from pyruntime.frontends.http.routes import metrics_routes

    return http_listener(port, options, service, metrics_routes(service))
