"""Builds every part from the configuration and runs it. This is the only wiring.

Devices come first: checkpoint, inventories, plugin host, READY=1. Only then is anything imported
or started that has to do with HTTP or the API server, which may be waiting for us.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import msgspec
import structlog

from agent import __version__
from agent.aio.threads import import_aside, in_thread
from agent.aio.topic import Wakeup
from agent.config import Config
from agent.controllers.allocations.controller import Allocations
from agent.devices.cordons import CordonBook
from agent.devices.plugin import Plugin, PluginSettings
from agent.devices.publisher import ListPublisher
from agent.devices.registry import FIRST_INVENTORY_SECONDS, PluginRegistry, PluginRunner
from agent.devices.topics import Bus
from agent.errors import describe
from agent.host.lock import NodeLock
from agent.host.systemd import Systemd
from agent.kubelet.deviceplugin.manager import DevicePluginManager
from agent.manager.components import Components
from agent.plugins.fpga.plugin import FpgaPlugin
from agent.plugins.lvm.plugin import LvmPlugin
from agent.plugins.lvm.tool import Lvm
from agent.plugins.vgpu.plugin import VgpuPlugin
from agent.status.control_server import ControlServer
from agent.status.heartbeat import Heartbeat
from agent.status.overview import Overview
from agent.telemetry.logs import configure_logging
from agent.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from agent.cluster.runtime.session import Cluster
    from agent.plugins.vgpu.hardware import Nvml

log = structlog.get_logger()

# Each bounds one step on the way to READY=1. Together they stay well inside TimeoutStartSec.
STORED_STATE_SECONDS = 2
REGISTRATION_SECONDS = 0.5
# READY=1 starts kubelet. While pods depend on our being quick, the large imports let it go first.
KUBELET_START_SECONDS = 3


class App:
    """`nvml` and `lvm` replace the real adapters, and `offline` keeps away from any API server."""

    def __init__(
        self,
        read_config: Callable[[], Config],
        *,
        nvml: "Nvml | None" = None,
        lvm: Lvm | None = None,
        offline: bool = False,
    ) -> None:
        self._read_config = read_config
        self._nvml, self._lvm, self._offline = nvml, lvm, offline
        self._reload = Wakeup()
        self._lock = NodeLock()
        self._systemd = Systemd()
        self._registry = PluginRegistry()
        self._host: DevicePluginManager | None = None
        self.ready = asyncio.Event()
        """Set once every part has been started."""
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
                    allocations = await self._serve_devices(config)
                    self._systemd.ready(self.overview.summary())
                    try:
                        await self._serve_the_rest(config, allocations)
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
        if any(settings.enabled for settings in msgspec.structs.astuple(config.plugins)):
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

    async def _serve_devices(self, config: Config) -> Allocations:
        keep, bus, metrics, kubelet = self.components.keep, self.bus, self.metrics, config.kubelet
        directory = kubelet.device_plugin_dir
        await keep("heartbeat", Heartbeat, self._systemd, self.overview.summary, metrics)
        cordons = await keep("cordons", CordonBook, config.state_dir, bus)
        allocations = await keep(
            "allocations",
            Allocations,
            directory,
            kubelet.pod_resources_socket,
            config.state_dir,
            bus,
            metrics,
        )
        publisher = await keep(
            "offers", ListPublisher, config.runtime_dir, kubelet.hardware_grace, self._registry, bus
        )
        self._host = await keep(
            "plugin_host", DevicePluginManager, directory, self._lock, self._registry, bus, metrics
        )
        await _at_most(STORED_STATE_SECONDS, allocations.loaded.wait())
        await _at_most(STORED_STATE_SECONDS, cordons.loaded.wait())

        plugins, common = config.plugins, (config.paths, bus, metrics)
        runners = [
            await self._keep_plugin(VgpuPlugin, plugins.vgpu, *common, self._nvml),
            await self._keep_plugin(LvmPlugin, plugins.lvm, *common, self._lvm),
            await self._keep_plugin(FpgaPlugin, plugins.fpga, *common),
        ]
        await _at_most(FIRST_INVENTORY_SECONDS + 1, publisher.covers(runners))
        await _at_most(REGISTRATION_SECONDS, self._host.settle())
        control = await keep("control", ControlServer, config.runtime_dir, self.overview, cordons)
        await control.listening.wait()
        return allocations

    async def _keep_plugin(
        self, kind: type[Plugin], settings: PluginSettings, *arguments: object
    ) -> PluginRunner:
        recipe = (kind, (settings, *arguments), settings.enabled)
        return await self.components.keep(
            kind.name, PluginRunner, *recipe, self._registry, self.bus
        )

    async def _serve_the_rest(self, config: Config, allocations: Allocations) -> None:
        if self._host and self.bus.allocations.value and not self.ready.is_set():
            await _at_most(KUBELET_START_SECONDS, self._host.all_registered())
        await import_aside("agent.status.http")
        from agent.status.http import HttpServer

        await self.components.keep("http", HttpServer, config.http, self.overview, self.metrics)
        if self._offline:
            return

        await import_aside("agent.cluster.runtime.session")
        from agent.cluster.runtime.session import Cluster
        from agent.controllers.allocations.pods import PodSource
        from agent.controllers.node_annotations import NodeAnnotations

        keep = self.components.keep
        cluster = await keep("cluster", Cluster, config.kubeconfig, config.node_name, self.metrics)
        await keep("pods", PodSource, allocations, cluster)
        await keep("node_annotations", NodeAnnotations, cluster, self.bus)
        await self._run_controllers(config, cluster)

    async def _run_controllers(self, config: Config, cluster: "Cluster") -> None:
        """Each is imported only if it is enabled: most nodes never pay for most of them."""
        keep, drop, bus, metrics = (
            self.components.keep,
            self.components.drop,
            self.bus,
            self.metrics,
        )
        settings = config.controllers

        if settings.node_report.enabled:
            from agent.controllers.node_report.controller import NodeReport

            await keep("node_report", NodeReport, settings.node_report, cluster, bus, metrics)
        else:
            await drop("node_report")

        if settings.node_resource.enabled:
            from agent.controllers.node_resource.controller import NodeResource

            paths = config.paths
            await keep(
                "node_resource", NodeResource, settings.node_resource, cluster, paths, metrics
            )
        else:
            await drop("node_resource")

        if settings.operator.enabled or settings.fpga_webhook.enabled:
            from agent.webhooks.server import WebhookServer

            webhooks = await keep("webhook_server", WebhookServer, settings.webhook_server, metrics)
        else:
            await drop("webhook_server")

        if settings.operator.enabled:
            from agent.controllers.operator.controller import Operator

            await keep("operator", Operator, settings.operator, cluster, webhooks, bus, metrics)
        else:
            await drop("operator")

        if settings.fpga_webhook.enabled:
            from agent.controllers.fpga_webhook.controller import FpgaWebhook

            await keep(
                "fpga_webhook", FpgaWebhook, settings.fpga_webhook, cluster, webhooks, metrics
            )
        else:
            await drop("fpga_webhook")

    def _registration(self, resource: str) -> tuple[bool, str]:
        return self._host.registration(resource) if self._host else (False, "starting")


async def _at_most(seconds: float, step: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await step
