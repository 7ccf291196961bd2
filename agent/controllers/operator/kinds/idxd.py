"""The Data Streaming and In-Memory Analytics Accelerators, which share the idxd driver."""

from typing import Annotated, Literal

from msgspec import Meta

from agent.controllers.operator.kinds.parts import (
    INIT_SELINUX,
    PRIVILEGED,
    ProvisionedSpec,
    Shared,
    check_provisioning,
    flag,
    read_only,
    variable,
    writable,
)
from agent.controllers.operator.model import NODE_NAME, Flag, InitContainer, PluginKind, Pod, Volume

INIT_IMAGE = "intel-idxd-config-initcontainer"


class IdxdSpec(ProvisionedSpec, frozen=True):
    shared_dev_num: Shared = 1


class DsaSpec(IdxdSpec, frozen=True):
    driver: Annotated[
        Literal["idxd", "vfio-pci"],
        Meta(description="The devices' driver.", extra_json_schema={"default": "idxd"}),
    ] = "idxd"


def idxd_volumes(spec: IdxdSpec, kind: str, *more: Volume) -> list[Volume]:
    volumes = [
        writable("sys-bus-dsa", "/sys/bus/dsa"),
        *more,
        writable("sys-devices", "/sys/devices"),
        Volume("scratch", "/idxd-init/scratch", {"emptyDir": {}}),
    ]
    if spec.provisioning_config:
        source = {"configMap": {"name": spec.provisioning_config}}
        volumes.append(Volume(f"intel-{kind}-config-volume", "/idxd-init/conf", source))
    return volumes


def dsa_pod(spec: DsaSpec) -> Pod:
    idxd = spec.driver == "idxd"
    return Pod(
        cpu=("50m", "100m"),
        memory=("25Mi", "50Mi"),
        flags=[
            Flag(("-driver", spec.driver), since="0.35.0", implied=idxd),
            *flag("-shared-dev-num", spec.shared_dev_num),
        ],
        volumes=[
            read_only("devfs", "/dev/dsa" if idxd else "/dev/vfio"),
            read_only("chardevs", "/dev/char"),
            read_only("sysfs", "/sys/bus/dsa"),
        ],
        init=InitContainer(
            name="intel-idxd-config-initcontainer",
            security=PRIVILEGED | INIT_SELINUX,
            env=[NODE_NAME, variable("DEVICE_TYPE", "dsa"), variable("DSA_DRIVER", spec.driver)],
            volumes=idxd_volumes(spec, "dsa", writable("sys-bus-pci", "/sys/bus/pci")),
        ),
    )


def iaa_pod(spec: IdxdSpec) -> Pod:
    return Pod(
        cpu=("60m", "120m"),
        memory=("25Mi", "50Mi"),
        flags=flag("-shared-dev-num", spec.shared_dev_num),
        volumes=[
            read_only("devfs", "/dev/iax"),
            read_only("chardevs", "/dev/char"),
            read_only("sysfs", "/sys/bus/dsa/devices"),
        ],
        init=InitContainer(
            name="intel-iaa-initcontainer",
            security=PRIVILEGED | INIT_SELINUX,
            env=[NODE_NAME, variable("DEVICE_TYPE", "iaa")],
            volumes=idxd_volumes(spec, "iaa"),
        ),
    )


DSA = PluginKind(
    name="dsa", spec=DsaSpec, pod=dsa_pod, check=check_provisioning, init_image=INIT_IMAGE
)
IAA = PluginKind(
    name="iaa",
    spec=IdxdSpec,
    pod=iaa_pod,
    check=check_provisioning,
    init_image=INIT_IMAGE,
    inherited_selector={"kubernetes.io/arch": "amd64"},
)
