"""Builds every component from the configuration and the catalog, and runs it.

Devices come first: checkpoint, inventories, registration, READY=1. Only then is anything imported
or started that has to do with HTTP or the API server, which may be waiting for us.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import structlog

from agent import __version__
from agent.aio.threads import import_aside, in_thread
from agent.aio.topic import Wakeup
from agent.catalog import CONTROLLERS, PLUGINS
from agent.config import Config
from agent.devices.cordons import CordonBook
from agent.devices.holders import Holders
from agent.devices.publisher import ListPublisher
from agent.devices.registry import FIRST_INVENTORY_SECONDS, PluginRegistry, PluginRunner
from agent.devices.topics import Bus
from agent.errors import describe
from agent.host.lock import NodeLock
from agent.host.systemd import Systemd
from agent.kubelet.deviceplugin.manager import DevicePluginManager
from agent.manager.components import Components
from agent.manager.entries import ControllerEntry, PluginEntry
from agent.status.control_server import ControlServer
from agent.status.heartbeat import Heartbeat
from agent.status.overview import Overview
from agent.telemetry.logs import configure_logging
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# Each bounds one step on the way to READY=1. Together they stay well inside TimeoutStartSec.
STORED_STATE_SECONDS = 2
REGISTRATION_SECONDS = 0.5
# READY=1 starts kubelet. While pods depend on our being quick, the large imports let it go first.
KUBELET_START_SECONDS = 3

# What every start needs is imported with this module, so that the loop never waits for it.
for _build in [e.build for e in PLUGINS] + [e.build for e in CONTROLLERS if e.before_devices]:
    _build.load()


class App:
    """`adapters` replace real hardware, by plugin. `offline` keeps away from any API server."""

    def __init__(
        self,
        read_config: Callable[[], Config],
        *,
        adapters: Mapping[str, object] | None = None,
        offline: bool = False,
    ) -> None:
        self._read_config = read_config
        self._adapters, self._offline = adapters or {}, offline
        self._reload = Wakeup()
        self._lock = NodeLock()
        self._systemd = Systemd()
        self._registry = PluginRegistry()
        self._manager: DevicePluginManager | None = None
        self.ready = asyncio.Event()
        """Set once every component has been started."""
        self.bus = Bus()
        self.metrics = Metrics()
        self.components = Components()
        self.overview = Overview(self.components, self._registry, self.bus, self._registration)

    def reload(self) -> None:
        self._reload.set()

    async def run(self) -> None:
        """Run until cancelled. Only a bad configuration at start, or a second agent, raises."""
        config = self._accept(self._read_config())
        log.info("starting", version=__version__)
        try:
            with self.metrics.collecting(self.overview.metrics):
                while True:
                    await self._serve_devices(config)
                    self._systemd.ready(self.overview.summary())
                    try:
                        await self._serve_the_rest(config)
                        self.overview.starting = False
                    except Exception:  # an import, say, after an upgrade in place
                        log.exception("serving devices only; mend this and restart the agent")
                        self.overview.starting = True
                    self.ready.set()
                    await self._reload.wait()
                    self._systemd.reloading()
                    config = await self._reread(config)
        finally:
            log.info("stopping")
            self._systemd.stopping()
            await self.components.supervisor.stop_all()
            self._lock.hold([])

    def _accept(self, config: Config) -> Config:
        with contextlib.suppress(OSError):  # the control socket will say so
            config.runtime_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        guarded = [config.runtime_dir]
        if config.enabled_plugins():
            guarded.append(config.kubelet.device_plugin_dir)
        self._lock.hold(guarded)
        configure_logging(config.log)
        return config

    async def _reread(self, old: Config) -> Config:
        try:
            config = self._accept(await in_thread(self._read_config, name="config"))
        except Exception as error:
            log.error("reload refused; the old configuration stays", reason=describe(error))
            self.overview.config_error = describe(error)
            return old
        log.info("configuration reloaded", changed=config != old)
        self.overview.config_error = ""
        return config

    async def _serve_devices(self, config: Config) -> None:
        keep, bus, metrics, kubelet = self.components.keep, self.bus, self.metrics, config.kubelet
        registry, directory = self._registry, kubelet.device_plugin_dir
        await keep("heartbeat", Heartbeat, self._systemd, self.overview.summary, metrics)
        cordons = await keep("cordons", CordonBook, config.state_dir, bus)
        holders = await keep("holders", Holders, config.state_dir, bus)
        early = [entry for entry in config.enabled_controllers() if entry.before_devices]
        loading = [cordons, holders, *[await self._keep_controller(e, config) for e in early]]
        # These two names are label values of metrics, so they stay as they are.
        publisher = await keep(
            "offers", ListPublisher, config.runtime_dir, kubelet.hardware_grace, registry, bus
        )
        self._manager = await keep(
            "plugin_host", DevicePluginManager, directory, self._lock, registry, bus, metrics
        )
        await _at_most(STORED_STATE_SECONDS, _all_loaded(loading))

        runners = [await self._keep_plugin(entry, config) for entry in PLUGINS]
        await _at_most(FIRST_INVENTORY_SECONDS + 1, publisher.covers(runners))
        await _at_most(REGISTRATION_SECONDS, self._manager.settle())
        control = await keep("control", ControlServer, config.runtime_dir, self.overview, cordons)
        await control.listening.wait()

    async def _keep_plugin(self, entry: PluginEntry, config: Config) -> PluginRunner:
        """A plugin that is switched off is built too, as pods may still hold its devices."""
        settings = config.settings_of(entry)
        adapter = [self._adapters[entry.name]] if entry.name in self._adapters else []
        recipe = entry.build, (settings, config.paths, self.bus, self.metrics, *adapter)
        return await self.components.keep(
            entry.name, PluginRunner, *recipe, settings.enabled, self._registry, self.bus
        )

    async def _serve_the_rest(self, config: Config) -> None:
        keep = self.components.keep
        if self._manager and self.bus.allocations.value and not self.ready.is_set():
            await _at_most(KUBELET_START_SECONDS, self._manager.all_registered())
        http = await import_aside("agent.status.http")
        await keep("http", http.HttpServer, config.http, self.overview, self.metrics)
        if self._offline:
            return

        session = await import_aside("agent.cluster.runtime.session")
        await keep("cluster", session.Cluster, config.kubeconfig, config.node_name, self.metrics)
        enabled = config.enabled_controllers()
        for entry in CONTROLLERS:
            if entry not in enabled:
                await self.components.drop(entry.name)
        for entry in enabled:
            if not entry.before_devices:
                await import_aside(entry.build.module)  # most nodes never pay for most of them
                await self._keep_controller(entry, config)

    async def _keep_controller(self, entry: ControllerEntry, config: Config) -> Any:
        usable = SimpleNamespace(
            **self.components.built,
            settings=config.settings_of(entry),
            paths=config.paths,
            kubelet=config.kubelet,
            bus=self.bus,
            metrics=self.metrics,
        )
        arguments = (attrgetter(name)(usable) for name in entry.uses)
        return await self.components.keep(entry.name, entry.build, *arguments)

    def _registration(self, resource: str) -> tuple[bool, str]:
        return self._manager.registration(resource) if self._manager else (False, "starting")


async def _all_loaded(components: list[Any]) -> None:
    for component in components:
        await component.loaded.wait()


async def _at_most(seconds: float, step: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await step
