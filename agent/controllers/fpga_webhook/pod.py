"""The few fields of a pod that the webhook reads. It patches and never rewrites, so no more."""

from collections.abc import Iterator
from typing import Any

from agent.cluster.records import Record
from agent.plugins.fpga.names import PREFIX


class Variable(Record, frozen=True):
    name: str = ""
    value: str | None = None
    value_from: Any = None

    @property
    def literal(self) -> str | None:
        """None if the value is only known on the node."""
        return (self.value or "") if self.value_from is None else None


class Resources(Record, frozen=True):
    limits: dict[str, Any] | None = None
    requests: dict[str, Any] | None = None


class Container(Record, frozen=True):
    name: str = ""
    env: tuple[Variable, ...] | None = None
    resources: Resources | None = None

    @property
    def limits(self) -> dict[str, Any]:
        return (self.resources and self.resources.limits) or {}

    @property
    def requests(self) -> dict[str, Any]:
        return (self.resources and self.resources.requests) or {}

    @property
    def fpga_names(self) -> list[str]:
        return sorted(name for name in self.limits | self.requests if name.startswith(PREFIX))


class Spec(Record, frozen=True):
    containers: tuple[Container, ...] | None = None
    init_containers: tuple[Container, ...] | None = None


class Metadata(Record, frozen=True):
    namespace: str | None = None


class Pod(Record, frozen=True):
    metadata: Metadata | None = None
    spec: Spec | None = None

    @property
    def namespace(self) -> str:
        return (self.metadata and self.metadata.namespace) or ""

    def fpga_containers(self) -> Iterator[tuple[str, Container]]:
        """Each container that names an FPGA resource, with its JSON Pointer."""
        spec = self.spec or Spec()
        lists = {"containers": spec.containers, "initContainers": spec.init_containers}
        for field, containers in lists.items():
            for index, container in enumerate(containers or ()):
                if container.fpga_names:
                    yield f"/spec/{field}/{index}", container
