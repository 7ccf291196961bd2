"""The types that describe a kind of device plugin.

A kind is the type of its spec, a few constants, and pure functions from a spec to what is special
about its pod. Its CRD, defaults, validation and DaemonSet all follow from that.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from agent.cluster.kinds import Json, Kind
from agent.cluster.records import Record
from agent.controllers.operator.images import image_problem

GROUP = "deviceplugin.intel.com"

Count = Annotated[int, Meta(ge=1)]


class Toleration(Record, frozen=True, omit_defaults=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class Spec(Record, frozen=True):
    """What every kind has. Unknown fields, such as those that Intel has retired, are ignored."""

    image: Annotated[str, Meta(description="The plugin's image, with a version or digest.")] = ""
    log_level: Annotated[int, Meta(ge=0, description="How much the plugin logs.")] = 0
    node_selector: Annotated[
        dict[str, str], Meta(description="The nodes to run on. Empty: all amd64 nodes.")
    ] = {}
    tolerations: Annotated[tuple[Toleration, ...], Meta(description="For the plugin's pods.")] = ()


class SpecWithInit(Spec, frozen=True):
    init_image: Annotated[str, Meta(description="An image that prepares the node first.")] = ""


S = TypeVar("S", bound=Spec)


class Flag(Struct, frozen=True):
    words: tuple[str, ...]
    since: str = ""
    """The first release that knows the flag. An older image would exit on it."""
    implied: bool = False
    """Older images behave like this anyway, so leaving it out loses nothing."""


class Volume(Struct, frozen=True):
    name: str
    path: str
    source: Json
    read_only: bool = False


class InitContainer(Struct, frozen=True, kw_only=True):
    name: str
    security: Json
    volumes: Sequence[Volume]
    env: Sequence[Json] = ()


def from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


NODE_NAME = from_field("NODE_NAME", "spec.nodeName")


class Pod(Struct, frozen=True, kw_only=True):
    """What sets one kind's pod apart from the others'."""

    cpu: tuple[str, str]
    """Request and limit, like `memory`."""
    memory: tuple[str, str]
    volumes: Sequence[Volume]
    flags: Sequence[Flag] = ()
    env: Sequence[Json] = (NODE_NAME,)
    init: InitContainer | None = None
    """Used only if the spec has an `initImage`."""
    mounts_token: bool = False
    selinux: bool = True
    termination_log: str = ""


class Rival(Struct, frozen=True):
    """One of the agent's own plugins that registers the same resources as a kind's."""

    plugin: str
    node_label: str
    """On the Nodes where it has devices."""


class InvalidSpecError(ValueError):
    """Says what is wrong, field by field, to the object's author."""


class PluginKind(Struct, Generic[S], frozen=True, kw_only=True):
    name: str
    spec: type[S]
    pod: Callable[[S], Pod]
    check: Callable[[S], Iterable[str]] | None = None
    """The problems of a spec that its type and the image rule do not catch."""
    tag: str = "0.36.0"
    init_image: str = ""
    """The name that an `initImage` must have. Empty: any."""
    needs_init: bool = False
    rival: Rival | None = None
    inherited_selector: dict[str, str] = {}
    """What Intel's operator adds to the node selector. That alone is no reason to roll."""

    @property
    def api(self) -> Kind:
        return Kind(GROUP, "v1", f"{self.name.title()}DevicePlugin", f"{self.name}deviceplugins")

    @property
    def app(self) -> str:
        """The name of the image and the container, and the value of the `app` label."""
        return f"intel-{self.name}-plugin"

    def daemon_set_name(self, object_name: str) -> str:
        return f"{self.app}-{object_name}"

    def defaults(self, spec: Json) -> dict[str, str]:
        """The fields to fill in. An image that the user has named is never touched."""
        images = {"image": self.app} | ({"initImage": self.init_image} if self.needs_init else {})
        return {
            key: f"intel/{name}:{self.tag}" for key, name in images.items() if not spec.get(key)
        }

    def read(self, raw: Json) -> S:
        """Default and validate a spec, or raise `InvalidSpecError`."""
        try:
            spec = msgspec.convert(raw | self.defaults(raw), self.spec)
        except msgspec.ValidationError as error:
            raise InvalidSpecError(str(error).replace("`$", "`spec")) from None
        problems = list(self._image_problems(spec))
        problems += self.check(spec) if self.check else ()
        if problems:
            raise InvalidSpecError("; ".join(problems))
        return spec

    def _image_problems(self, spec: S) -> Iterable[str]:
        if problem := image_problem(spec.image, self.app):
            yield f"image: {problem}"
        init_image = init_image_of(spec) if self.init_image else ""
        if init_image and (problem := image_problem(init_image, self.init_image)):
            yield f"initImage: {problem}"


AnyKind = PluginKind[Any]


def init_image_of(spec: Spec) -> str:
    return spec.init_image if isinstance(spec, SpecWithInit) else ""
