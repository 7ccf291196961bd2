"""QuickAssist Technology."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from agent.controllers.operator.kinds.parts import (
    CREATE,
    INIT_SELINUX,
    PRIVILEGED,
    ProvisionedSpec,
    check_provisioning,
    flag,
    read_only,
    variable,
    writable,
)
from agent.controllers.operator.model import (
    NODE_NAME,
    Count,
    InitContainer,
    PluginKind,
    Pod,
    Volume,
)

VfDriver = Literal[
    "dh895xccvf", "c3xxxvf", "c6xxvf", "d15xxvf", "4xxxvf", "420xxvf", "c4xxxvf", "6xxxvf"
]
QAT_PF_IDS: dict[VfDriver, str] = {
    "dh895xccvf": "0434 0435",
    "c3xxxvf": "19e2",
    "c6xxvf": "37c8",
    "d15xxvf": "6f54",
    "4xxxvf": "4940 4942 4944",
    "420xxvf": "4946",
    "c4xxxvf": "18a0",
    "6xxxvf": "4948",
}


class QatSpec(ProvisionedSpec, frozen=True):
    dpdk_driver: Annotated[
        Literal["igb_uio", "vfio-pci"], Meta(description="What to bind VFs to. Unset: vfio-pci.")
    ] = "vfio-pci"
    kernel_vf_drivers: Annotated[
        tuple[VfDriver, ...], Meta(description="The VFs to serve. Unset: c6xxvf and 4xxxvf.")
    ] = ()
    max_num_devices: Annotated[Count, Meta(description="How many to offer. Unset: 32.")] = 32
    preferred_allocation_policy: Annotated[
        Literal["balanced", "packed"] | None, Meta(description="Which VFs to prefer.")
    ] = None


def check_qat(spec: QatSpec) -> Iterator[str]:
    yield from check_provisioning(spec)
    if spec.provisioning_config and not {"4xxxvf", "420xxvf"} & set(spec.kernel_vf_drivers):
        yield "provisioningConfig needs 4xxxvf or 420xxvf in kernelVfDrivers"


def qat_pod(spec: QatSpec) -> Pod:
    init_volumes = [writable("sysfs", "/sys", CREATE)]
    if spec.provisioning_config:
        source = {"configMap": {"name": spec.provisioning_config, "defaultMode": 0o440}}
        init_volumes.append(Volume("intel-qat-config-volume", "/qat-init/conf", source))
    pf_ids = " ".join(QAT_PF_IDS[driver] for driver in spec.kernel_vf_drivers)
    return Pod(
        cpu=("70m", "140m"),
        memory=("15Mi", "30Mi"),
        flags=[
            *flag("-dpdk-driver", spec.dpdk_driver),
            *flag("-kernel-vf-drivers", ",".join(spec.kernel_vf_drivers) or "c6xxvf,4xxxvf"),
            *flag("-max-num-devices", spec.max_num_devices),
            *flag("-allocation-policy", spec.preferred_allocation_policy),
        ],
        volumes=[
            read_only("devdir", "/dev/vfio"),
            read_only("debugfsdir", "/sys/kernel/debug"),
            writable("pcidir", "/sys/bus/pci"),
        ],
        init=InitContainer(
            name="intel-qat-initcontainer",
            security=PRIVILEGED | INIT_SELINUX,
            env=[variable("ENABLED_QAT_PF_PCIIDS", pf_ids), NODE_NAME],
            volumes=init_volumes,
        ),
    )


QAT = PluginKind(
    name="qat", spec=QatSpec, pod=qat_pod, check=check_qat, init_image="intel-qat-initcontainer"
)
