"""Intel's own FPGA plugin, which must not share a node with the agent's."""

from typing import Annotated, Literal

from msgspec import Meta

from agent.controllers.operator.kinds.parts import (
    CREATE,
    TERMINATION_LOG,
    flag,
    read_only,
    writable,
)
from agent.controllers.operator.model import InitContainer, PluginKind, Pod, Rival, SpecWithInit
from agent.plugins.fpga.names import MODE_LABEL


class FpgaSpec(SpecWithInit, frozen=True):
    mode: Annotated[
        Literal["af", "region", "regiondevel"], Meta(description="What to offer. Unset: af.")
    ] = "af"


def fpga_pod(spec: FpgaSpec) -> Pod:
    return Pod(
        cpu=("80m", "160m"),
        memory=("30Mi", "60Mi"),
        flags=flag("-mode", spec.mode),
        volumes=[
            read_only("devfs", "/dev"),
            read_only("sysfs", "/sys/class"),
            writable("cdidir", "/var/run/cdi", CREATE),
        ],
        mounts_token=True,
        termination_log=TERMINATION_LOG,
        init=InitContainer(
            name="intel-fpga-initcontainer",
            security={"allowPrivilegeEscalation": False},
            volumes=[writable("intel-fpga-sw", "/opt/intel/fpga-sw", CREATE)],
        ),
    )


FPGA = PluginKind(
    name="fpga",
    spec=FpgaSpec,
    pod=fpga_pod,
    tag="0.32.1",  # The last release for which Intel built this plugin.
    init_image="intel-fpga-initcontainer",
    needs_init=True,
    rival=Rival("fpga", MODE_LABEL),
)
