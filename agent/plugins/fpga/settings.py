"""The `plugins.fpga` section."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from agent.core.settings import Section

Mode = Literal["af", "region", "regiondevel"]


class FpgaSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve Intel FPGAs once a driver is there.")] = True
    mode: Annotated[Mode, Meta(description="What a pod is given.")] = "af"
    bitstream_dir: Annotated[Path, Meta(description="Where region mode finds bitstreams.")] = Path(
        "/srv/intel.com/fpga"
    )
