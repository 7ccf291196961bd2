"""The keys of `slo-controller-config` that we read. Each keeps its own last good value."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from agent.controllers.node_resource.colocation import Selector, selects

T = TypeVar("T")


class _Document(Struct, frozen=True, rename="camel"):
    pass


class ModelRatios(_Document, frozen=True):
    base_ratio: float | None = None
    hyper_thread_enabled_ratio: float | None = None
    turbo_enabled_ratio: float | None = None
    hyper_thread_turbo_enabled_ratio: float | None = None


class NormalizationLayer(_Document, frozen=True):
    node_selector: Selector | None = None
    enable: bool | None = None
    default_ratio: float | None = None
    ratio_model: dict[str, ModelRatios] = {}


class Normalization(NormalizationLayer, frozen=True):
    node_configs: tuple[NormalizationLayer, ...] = ()


class AmplificationLayer(_Document, frozen=True):
    node_selector: Selector | None = None
    enable: bool | None = None
    resource_amplification_ratio: dict[str, float] = {}


class Amplification(AmplificationLayer, frozen=True):
    node_configs: tuple[AmplificationLayer, ...] = ()


class CgroupPath(_Document, frozen=True):
    base: str = ""
    parent_dir: str = ""
    relative_path: str = ""


class HostApplication(_Document, frozen=True):
    name: str = ""
    priority: str = ""
    qos: str = ""
    cgroup_path: CgroupPath | None = None


class HostApplicationsLayer(_Document, frozen=True):
    node_selector: Selector | None = None
    applications: tuple[HostApplication, ...] = ()


class HostApplications(HostApplicationsLayer, frozen=True):
    node_configs: tuple[HostApplicationsLayer, ...] = ()


class _Selective(Protocol):
    @property
    def node_selector(self) -> Selector | None: ...


L = TypeVar("L", bound=_Selective)


def first_match(entries: Iterable[L], labels: Mapping[str, str]) -> L | None:
    return next((entry for entry in entries if selects(entry.node_selector, labels)), None)


class Key(Generic[T]):
    def __init__(self, name: str, read: Callable[[str], T], event_reason: str) -> None:
        self.name = name
        self.event_reason = event_reason
        self.value: T | None = None
        """The last good value; None while there has been none."""
        self.problem = ""
        """What is wrong with the present text."""
        self._read = read
        self._text: str | None = None

    def update(self, data: Mapping[str, str]) -> bool:
        """Take up the key's text, and say whether it is newly bad. No text means the defaults."""
        text = data.get(self.name, "").strip() or "{}"
        if text == self._text:
            return False
        self._text = text
        try:
            self.value, self.problem = self._read(text), ""
        except ValueError as error:
            effect = "it is not used" if self.value is None else "the last good one stays"
            self.problem = f"{self.name} is invalid, so {effect}: {error}"
        return bool(self.problem)
