"""The Dynamic Load Balancer."""

from agent.controllers.operator.kinds.parts import (
    CREATE,
    PRIVILEGED,
    TERMINATION_LOG,
    read_only,
    writable,
)
from agent.controllers.operator.model import InitContainer, PluginKind, Pod, SpecWithInit


def dlb_pod(spec: SpecWithInit) -> Pod:
    return Pod(
        cpu=("40m", "100m"),
        memory=("15Mi", "30Mi"),
        volumes=[read_only("devfs", "/dev"), read_only("sysfs", "/sys/class/dlb2")],
        selinux=False,
        termination_log=TERMINATION_LOG,
        init=InitContainer(
            name="enable-vfs",
            security=PRIVILEGED,
            volumes=[
                writable("sysfs-devices", "/sys/devices", CREATE),
                writable("sysfs-driver-dlb2", "/sys/bus/pci/drivers/dlb2", CREATE),
            ],
        ),
    )


DLB = PluginKind(
    name="dlb",
    spec=SpecWithInit,
    pod=dlb_pod,
    tag="0.32.1",  # The last release for which Intel built this plugin.
    init_image="intel-dlb-initcontainer",
)
