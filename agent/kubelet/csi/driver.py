"""The CSI driver as a component: the node service, kept in kubelet's plugin registry.

Kubelet needs no Identity or Controller service, and no staging.
"""

from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from prometheus_client.metrics_core import Metric

from agent.devices.volumes import DRIVER, Publisher
from agent.kubelet.api.pluginregistration import PluginInfo
from agent.kubelet.csi.service import NodeService
from agent.kubelet.registration import Registration
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics, gauge_family

APART = (
    "the agent has a mount namespace of its own, so kubelet may not see the pods' volumes; "
    "take ProtectSystem=, PrivateTmp= and their kin out of its unit"
)


class CsiDriver:
    def __init__(
        self,
        publisher: Publisher,
        root_dir: Path,
        node_name: Callable[[], Awaitable[str]],
        metrics: Metrics,
    ) -> None:
        info = PluginInfo(type="CSIPlugin", name=DRIVER, supported_versions=["1.0.0"])
        self._service = NodeService(publisher, node_name, metrics)
        self._registration = Registration(root_dir, info, [self._service], metrics)
        self._metrics = metrics

    async def run(self) -> None:
        with self._metrics.collecting(self._collect):
            await self._registration.run()

    def report(self) -> Report:
        warnings = (APART,) if self._service.is_apart else ()
        if not (problem := self._registration.problem):
            return Report(summary=f"{DRIVER} is registered with kubelet", warnings=warnings)
        warning = (
            f"{DRIVER} is not registered, so no pod gets a volume ({problem}); check that kubelet "
            f"runs, reaches the API server and watches {self._registration.socket.parent} "
            "(kubelet.rootDir)"
        )
        return Report(summary=f"{DRIVER} is not registered", warnings=(warning, *warnings))

    def _collect(self) -> Iterator[Metric]:
        yield gauge_family(
            "csi_registered",
            "1 while kubelet has the volume driver registered.",
            [],
            [([], not self._registration.problem)],
        )
