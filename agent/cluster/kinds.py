"""Kinds of API objects, and the paths at which the server keeps them."""

from typing import Any
from urllib.parse import quote

import msgspec

from agent.cluster.errors import ApiError

Json = dict[str, Any]


class Kind(msgspec.Struct, frozen=True):
    """A kind of object, such as `Kind("apps", "v1", "DaemonSet", "daemonsets")`."""

    group: str
    version: str
    name: str
    plural: str

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def resource(self) -> str:
        """The name that kubectl and error messages use, such as `daemonsets.apps`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def may_be_custom(self) -> bool:
        """The group of a CRD must have a dot. Every server has the kinds whose group has none."""
        return "." in self.group

    def path(self, namespace: str = "", name: str | None = None, subresource: str = "") -> str:
        """Where an object lives or, with no name, the collection."""
        parts = ["/apis" if self.group else "/api", self.api_version]
        if namespace:
            parts += ["namespaces", _segment(namespace)]
        parts.append(self.plural)
        if name is not None:
            parts.append(_segment(name))
        if subresource:
            parts.append(subresource)
        return "/".join(parts)


def field_equals(field: str, value: str) -> str:
    """A field selector in which `value` stays one value, whatever it contains."""
    for special in "\\,=":
        value = value.replace(special, "\\" + special)
    return f"{field}={value}"


def _segment(name: str) -> str:
    # No quoting keeps these from addressing the collection or its parent.
    if name in ("", ".", ".."):
        raise ApiError(f"{name!r} is not a valid object name")
    return quote(name, safe="")


CONFIG_MAPS = Kind("", "v1", "ConfigMap", "configmaps")
EVENTS = Kind("", "v1", "Event", "events")
NODES = Kind("", "v1", "Node", "nodes")
PODS = Kind("", "v1", "Pod", "pods")
DAEMON_SETS = Kind("apps", "v1", "DaemonSet", "daemonsets")
CSI_DRIVERS = Kind("storage.k8s.io", "v1", "CSIDriver", "csidrivers")
LEASES = Kind("coordination.k8s.io", "v1", "Lease", "leases")
DEVICE_CLASSES = Kind("resource.k8s.io", "v1", "DeviceClass", "deviceclasses")
RESOURCE_CLAIMS = Kind("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims")
CLAIM_TEMPLATES = Kind("resource.k8s.io", "v1", "ResourceClaimTemplate", "resourceclaimtemplates")
RESOURCE_SLICES = Kind("resource.k8s.io", "v1", "ResourceSlice", "resourceslices")
ACCESS_REVIEWS = Kind(
    "authorization.k8s.io", "v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews"
)
SELF_REVIEWS = Kind("authentication.k8s.io", "v1", "SelfSubjectReview", "selfsubjectreviews")
