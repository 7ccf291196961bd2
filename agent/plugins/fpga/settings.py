"""The `plugins.fpga` section."""

from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta

from agent.devices.model import Driver
from agent.devices.plugin import FrontEnd, PluginSection
from agent.plugins.fpga.names import DOMAIN, PREFIX, Mode
from agent.settings.types import SettingError

DRIVER = Driver(DOMAIN, "fpga")


class FpgaSettings(PluginSection, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve Intel FPGAs once a driver is there.")] = True
    mode: Annotated[
        Mode,
        Meta(
            description="What a pod gets: a port as it is programmed (`af`), a card programmed for "
            "it (`region`), or a card to program itself (`regiondevel`). The Node annotation "
            "`fpga.intel.com/device-plugin-mode` overrides it."
        ),
    ] = "af"
    bitstream_dir: Annotated[
        Path,
        Meta(description="Where `region` mode finds `<interface ID>/<AFU ID>.gbs` or `.aocx`."),
    ] = Path("/srv/intel.com/fpga")
    front_end: Annotated[
        FrontEnd, Meta(description="Pods get ports by a limit (`devicePlugin`) or a claim (`dra`).")
    ] = "devicePlugin"

    driver: ClassVar[Driver] = DRIVER

    def __post_init__(self) -> None:
        if self.front_end == "dra" and self.mode != "af":
            raise SettingError("frontEnd", "dra serves only mode af; set that, or use devicePlugin")

    @property
    def uses_dra(self) -> bool:
        return self.enabled and self.front_end == "dra"

    def names_resource(self, resource: str) -> bool:
        return resource.startswith(PREFIX)
