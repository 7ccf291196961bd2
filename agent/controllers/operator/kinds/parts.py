"""What several kinds have in common."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from agent.cluster.kinds import Json
from agent.controllers.operator.model import Count, Flag, SpecWithInit, Volume

Shared = Annotated[Count, Meta(description="How many containers may share a device. Unset: 1.")]

CREATE = "DirectoryOrCreate"
PRIVILEGED: Json = {"privileged": True}
INIT_SELINUX: Json = {"seLinuxOptions": {"type": "container_device_plugin_init_t"}}
NFD_SOURCES = "/etc/kubernetes/node-feature-discovery/source.d/"
# The containers' /dev is the host's, read-only, so the usual /dev/termination-log cannot be made.
TERMINATION_LOG = "/tmp/termination-log"


def writable(name: str, path: str, type_: str = "") -> Volume:
    return Volume(name, path, {"hostPath": {"path": path, "type": type_}})


def read_only(name: str, path: str, type_: str = "") -> Volume:
    return replace(writable(name, path, type_), read_only=True)


def flag(name: str, value: object, since: str = "") -> list[Flag]:
    """A flag and its value, or nothing if the value is unset."""
    return [Flag((name, str(value)), since)] if value else []


def variable(name: str, value: str) -> Json:
    return {"name": name, "value": value}


class ProvisionedSpec(SpecWithInit, frozen=True):
    provisioning_config: Annotated[
        str, Meta(description="A ConfigMap that tells initImage what to set up.")
    ] = ""


def check_provisioning(spec: ProvisionedSpec) -> Iterator[str]:
    if spec.provisioning_config and not spec.init_image:
        yield "provisioningConfig is read by the init container, so set initImage too"
