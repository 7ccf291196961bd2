"""The `plugins.fpga` section."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from agent.devices.plugin import PluginSection
from agent.plugins.fpga.names import PREFIX, Mode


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

    def names_resource(self, resource: str) -> bool:
        return resource.startswith(PREFIX)
