"""What plugins and the DRA front end share. It is imported only where DRA is in use."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from agent.devices.model import ContainerEdits
from agent.errors import AgentError


class ClaimError(AgentError):
    """A claim cannot be prepared. Kubelet tries again, and never fails the pod for it."""


class ObstacleError(ClaimError):
    """What is in the way may pass: late hardware, or a claim that has yet to be unprepared."""


class ClaimRef(Struct, frozen=True):
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class PreparedDevice(Struct, frozen=True, kw_only=True):
    """What kubelet is told of one device of a claim."""

    request: str
    pool: str
    name: str
    share_id: str
    cdi_names: tuple[str, ...]


class ClaimedDevice(Struct, frozen=True):
    """What kubelet is told of the health of a device that claims have."""

    pool: str
    name: str
    healthy: bool
    reason: str


class Grant(Struct, frozen=True):
    """One device that the scheduler has given to a claim."""

    device: str
    """Its name in the ResourceSlice."""
    amounts: dict[str, int] = {}
    """The claim's part of each capacity. Empty if it has the device to itself."""
    watching: bool = False
    """The claim has admin access: it reaches the device, and takes nothing of it."""


class Preparation(Struct, frozen=True):
    """What a container needs to use some grants together."""

    edits: ContainerEdits
    alone: bool = False
    """The edits are only right in a container that has no other devices of the driver."""


@runtime_checkable
class ClaimServer(Protocol):
    """A plugin whose devices claims can have."""

    def claims(self) -> "DeviceClaims": ...


class DeviceClaims(Protocol):
    def id_of(self, device: str) -> str | None:
        """Return the ID behind a name in a ResourceSlice, or None if the name is not of ours."""

    def check_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Raise `ClaimError` unless these opaque parameters are honoured."""

    async def prepare(self, grants: Sequence[Grant], earlier: Preparation | None) -> Preparation:
        """Check the hardware and say what a container needs, or raise `ClaimError`.

        `earlier` is what the same grants got before. Its limits stay, whatever the settings are.
        """
