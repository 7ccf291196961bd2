"""The configuration file as a whole. Each part owns the type of its own section."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from agent import DEFAULT_CONFIG
from agent.controllers.fpga_webhook.settings import FpgaWebhookSettings
from agent.controllers.node_report.settings import NodeReportSettings
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.controllers.operator.settings import OperatorSettings
from agent.errors import ConfigError
from agent.kubelet.settings import KubeletSettings
from agent.plugins.fpga.names import PREFIX as FPGA_PREFIX
from agent.plugins.fpga.settings import FpgaSettings
from agent.plugins.lvm.settings import LvmSettings
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.document import read_document
from agent.settings.reader import read_settings
from agent.settings.types import Paths, Section, SettingError
from agent.status.settings import HttpSettings
from agent.telemetry.settings import LogSettings
from agent.webhooks.settings import WebhookServerSettings


class HostSettings(Section, frozen=True):
    sysfs: Annotated[Path, Meta(description="Where sysfs is mounted.")] = Path("/sys")
    dev: Annotated[Path, Meta(description="Where the device nodes are.")] = Path("/dev")
    proc: Annotated[Path, Meta(description="Where procfs is mounted.")] = Path("/proc")
    cdi_dir: Annotated[Path, Meta(description="Where the container runtime reads CDI specs.")] = (
        Path("/var/run/cdi")
    )


class Plugins(Section, frozen=True):
    vgpu: VgpuSettings = VgpuSettings()
    lvm: LvmSettings = LvmSettings()
    fpga: FpgaSettings = FpgaSettings()

    def __post_init__(self) -> None:
        for index, pool in enumerate(self.lvm.pools):
            if pool.resource in self.vgpu.resource_names or pool.resource.startswith(FPGA_PREFIX):
                raise SettingError(
                    f"lvm.pools[{index}].resourceName",
                    f"{pool.resource} is another plugin's resource; give the pool its own name",
                )


class Controllers(Section, frozen=True):
    node_report: NodeReportSettings = NodeReportSettings()
    node_resource: NodeResourceSettings = NodeResourceSettings()
    operator: OperatorSettings = OperatorSettings()
    fpga_webhook: FpgaWebhookSettings = FpgaWebhookSettings()
    webhook_server: WebhookServerSettings = WebhookServerSettings()


class Config(Section, frozen=True):
    node_name: Annotated[
        Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)] | None,
        Meta(description="Unset: $NODE_NAME, the node that the credentials name, the host name."),
    ] = None
    kubeconfig: Annotated[
        Path | None,
        Meta(description="Unset: $KUBECONFIG, in-cluster credentials, then kubelet's own."),
    ] = None
    state_dir: Annotated[Path, Meta(description="What must outlast a reboot.")] = Path(
        "/var/lib/device-agent"
    )
    runtime_dir: Annotated[
        Path, Meta(description="The control socket, and what a reboot must forget.")
    ] = Path("/run/device-agent")
    host: HostSettings = HostSettings()
    kubelet: KubeletSettings = KubeletSettings()
    http: HttpSettings = HttpSettings()
    log: LogSettings = LogSettings()
    plugins: Plugins = Plugins()
    controllers: Controllers = Controllers()

    @property
    def paths(self) -> Paths:
        return Paths(
            sysfs=self.host.sysfs,
            dev=self.host.dev,
            proc=self.host.proc,
            cdi_dir=self.host.cdi_dir,
            state_dir=self.state_dir,
            runtime_dir=self.runtime_dir,
            device_plugin_dir=self.kubelet.device_plugin_dir,
        )


def load_config(path: Path = DEFAULT_CONFIG) -> Config:
    """Read the file, or raise `ConfigError` with all that is wrong in it."""
    try:
        document = read_document(path)
    except FileNotFoundError:
        if path == DEFAULT_CONFIG:
            return Config()
        raise ConfigError(f"{path}: no such file; create it or correct --config") from None
    return read_settings(document, Config, source=str(path))
