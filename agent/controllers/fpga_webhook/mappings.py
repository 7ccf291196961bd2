"""Mappings: the names under which a namespace may ask for FPGAs. Pure.

They are also the access control, so everything here is derived from the objects that exist now.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from agent.cluster.kinds import Kind
from agent.cluster.records import Meta, Record
from agent.plugins.fpga.names import DOMAIN, PREFIX, Mode, af_resource, is_hex, region_resource

FUNCTIONS = Kind(DOMAIN, "v2", "AcceleratorFunction", "acceleratorfunctions")
REGIONS = Kind(DOMAIN, "v2", "FpgaRegion", "fpgaregions")


class MappingObject(Record, frozen=True):
    """Either kind. Any spec decodes, so that a spoilt object replaces its usable predecessor."""

    metadata: Meta
    spec: Any = None


class Mapping(Struct, frozen=True, gc=False):
    """Either `problem` says why it is unusable, or the fields after it say what it stands for."""

    kind: str
    namespace: str
    name: str
    problem: str = ""
    mode: Mode = "af"
    resource: str = ""
    interface_id: str = ""
    afu_id: str = ""


def read_function(found: MappingObject) -> Mapping:
    identity = (FUNCTIONS.name, found.metadata.namespace, found.metadata.name)
    if problem := _why_not_hex(found, "interfaceId") or _why_not_hex(found, "afuId"):
        return Mapping(*identity, problem)
    mode, interface_id, afu_id = (_field(found, key) for key in ("mode", "interfaceId", "afuId"))
    if mode == "af":
        return Mapping(*identity, "", "af", af_resource(interface_id, afu_id), interface_id, afu_id)
    if mode == "region":
        return Mapping(*identity, "", "region", region_resource(interface_id), interface_id, afu_id)
    return Mapping(*identity, f"its mode is {mode[:40]!r}, and must be af or region")


def read_region(found: MappingObject) -> Mapping:
    identity = (REGIONS.name, found.metadata.namespace, found.metadata.name)
    if problem := _why_not_hex(found, "interfaceId"):
        return Mapping(*identity, problem)
    interface_id = _field(found, "interfaceId")
    return Mapping(*identity, "", "regiondevel", region_resource(interface_id), interface_id)


def _field(found: MappingObject, key: str) -> str:
    value = found.spec.get(key) if isinstance(found.spec, dict) else None
    return value if isinstance(value, str) else ""


def _why_not_hex(found: MappingObject, key: str) -> str:
    text = _field(found, key)
    return "" if is_hex(text) else f"its {key} {text[:48]!r} is not an even number of hex digits"


class Catalogue:
    """What one namespace offers, arranged so that each question takes one look-up."""

    def __init__(self, namespace: str, mappings: Iterable[Mapping]) -> None:
        self.namespace = namespace
        self._named: dict[str, list[Mapping]] = {}
        self._real: set[str] = set()
        self._grants: set[tuple[Mode, str, str]] = set()
        for mapping in mappings:
            self._named.setdefault(PREFIX + mapping.name, []).append(mapping)
            if not mapping.problem:
                self._real.add(mapping.resource)
                self._grants.add((mapping.mode, mapping.interface_id, mapping.afu_id))
        self.offered = sorted(name for name in self._named if not self.problem(name))
        """The mapped names that work."""

    def mapping(self, name: str) -> Mapping | None:
        return self._named[name][0] if name in self._named else None

    def problem(self, name: str) -> str:
        """Why a mapped name cannot be used, if it cannot."""
        first, *others = self._named[name]
        where = f"{self.namespace}/{first.name}"
        if others:
            return f"{where} is both an {FUNCTIONS.name} and an {REGIONS.name}; delete one of them"
        problem = first.problem or self._why_hidden(first)
        return problem and f"the {first.kind} {where} is unusable: {problem}"

    def _why_hidden(self, mapping: Mapping) -> str:
        """A pod that is reviewed again would have our output taken for a mapped name."""
        namesakes = self._named.get(mapping.resource)
        if not namesakes:
            return ""
        namesake, *others = namesakes
        # Pairs show that a name is our output, but a pod of mode regiondevel has none.
        adds_pairs = (namesake.mode, mapping.mode) == ("region", "regiondevel")
        if namesake.resource == mapping.resource and not others and not adds_pairs:
            return ""
        return f"the {namesake.kind} {namesake.name} is named for its resource; rename that one"

    def problems(self) -> Iterator[str]:
        return filter(None, map(self.problem, self._named))

    def is_real(self, name: str) -> bool:
        return name in self._real

    def may_program(self, interface_id: str, afu_id: str) -> bool:
        return ("region", interface_id, afu_id) in self._grants

    def may_develop(self, interface_id: str) -> bool:
        return ("regiondevel", interface_id, "") in self._grants


class Mappings:
    """Every namespace's mappings. A review's cost does not depend on the other namespaces."""

    def __init__(self) -> None:
        self._objects: dict[str, dict[tuple[str, str], Mapping]] = {}
        self._catalogues: dict[str, Catalogue] = {}

    def __len__(self) -> int:
        return sum(map(len, self._objects.values()))

    def change(self, old: Mapping | None, new: Mapping | None) -> None:
        """Take an informer's word: `old` is None for an add, and `new` for a delete."""
        if old:
            self._catalogues.pop(old.namespace, None)
            del self._objects[old.namespace][old.kind, old.name]
            if not self._objects[old.namespace]:
                del self._objects[old.namespace]
        if new:
            self._catalogues.pop(new.namespace, None)
            self._objects.setdefault(new.namespace, {})[new.kind, new.name] = new

    def catalogue(self, namespace: str) -> Catalogue:
        if namespace not in self._objects:
            return Catalogue(namespace, ())  # not kept: a caller can make up any number of these
        if namespace not in self._catalogues:
            self._catalogues[namespace] = Catalogue(namespace, self._objects[namespace].values())
        return self._catalogues[namespace]

    def problems(self) -> list[str]:
        return [problem for name in self._objects for problem in self.catalogue(name).problems()]
