"""Intel GPUs."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, field

from agent.controllers.operator.kinds.parts import (
    CREATE,
    INIT_SELINUX,
    NFD_SOURCES,
    Shared,
    flag,
    read_only,
    writable,
)
from agent.controllers.operator.model import (
    NODE_NAME,
    Flag,
    InitContainer,
    PluginKind,
    Pod,
    SpecWithInit,
    from_field,
)


class GpuSpec(SpecWithInit, frozen=True):
    shared_dev_num: Shared = 1
    enable_monitoring: Annotated[bool, Meta(description="Offer a monitoring resource.")] = False
    monitoring_mode: Annotated[
        Literal["split", "single"] | None, Meta(description="One for each driver, or one for all.")
    ] = None
    preferred_allocation_policy: Annotated[
        Literal["balanced", "packed", "none"], Meta(description="Which shared GPU to prefer.")
    ] = "none"
    allow_ids: Annotated[str, Meta(description="Only these PCI IDs, like 0x56c0,0x56c1.")] = field(
        default="", name="allowIDs"
    )
    deny_ids: Annotated[str, Meta(description="All but these PCI IDs.")] = field(
        default="", name="denyIDs"
    )
    bypath_mode: Annotated[
        Literal["none", "single", "all"] | None, Meta(description="Which by-path links to mount.")
    ] = None


def check_gpu(spec: GpuSpec) -> Iterator[str]:
    if spec.preferred_allocation_policy != "none" and spec.shared_dev_num == 1:
        yield f"preferredAllocationPolicy {spec.preferred_allocation_policy} needs sharedDevNum > 1"
    if spec.allow_ids and spec.deny_ids:
        yield "set allowIDs or denyIDs, not both"
    for name, ids in (("allowIDs", spec.allow_ids), ("denyIDs", spec.deny_ids)):
        if ids and not re.fullmatch("0x[0-9a-f]{4}(,0x[0-9a-f]{4})*", ids):
            yield f"{name}: write {ids!r} like 0x56c0,0x56c1, in lower case and without spaces"


def gpu_pod(spec: GpuSpec) -> Pod:
    monitoring = [Flag(("-enable-monitoring",))]
    if spec.monitoring_mode:
        monitoring.append(Flag((f"-monitoring-mode={spec.monitoring_mode}",), since="0.36.0"))
    return Pod(
        cpu=("40m", "100m"),
        memory=("45Mi", "90Mi"),
        flags=[
            *(monitoring if spec.enable_monitoring else ()),
            *flag("-shared-dev-num", spec.shared_dev_num),
            *flag("-allocation-policy", spec.preferred_allocation_policy),
            *flag("-allow-ids", spec.allow_ids, since="0.34.0"),
            *flag("-deny-ids", spec.deny_ids, since="0.34.0"),
            *flag("-bypath", spec.bypath_mode, since="0.34.1"),
        ],
        env=[NODE_NAME, from_field("HOST_IP", "status.hostIP")],
        volumes=[
            read_only("devfs", "/dev/dri"),
            read_only("sysfsdrm", "/sys/class/drm"),
            writable("cdipath", "/var/run/cdi", CREATE),
        ],
        mounts_token=True,
        init=InitContainer(
            name="intel-gpu-initcontainer",
            security=INIT_SELINUX,
            volumes=[writable("nfd-sources", NFD_SOURCES, CREATE)],
        ),
    )


GPU = PluginKind(name="gpu", spec=GpuSpec, pod=gpu_pod, check=check_gpu)
