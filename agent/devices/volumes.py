"""What a plugin that makes volumes offers to kubelet's front end and to the controllers.

Every operation is safe to repeat, and one that has begun goes on if its caller gives up.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from agent.aio.topic import Topic
from agent.errors import AgentError

DRIVER = "lvm.device-agent"
TOPOLOGY_KEY = "device-agent/node"

MIB = 2**20
SMALLEST_VOLUME = {"ext4": 32 * MIB, "xfs": 300 * MIB}
"""The file systems that we make, each with the least room that it needs."""
DEFAULT_FILE_SYSTEM = "ext4"


class VolumeError(AgentError):
    """An operation has failed. As itself: it may work when it is repeated."""


class RefusedError(VolumeError):
    """The request cannot be met on this node as it stands."""


class NoSuchVolumeError(VolumeError):
    """A good look at the disks found no such volume."""


class Publication(Struct, frozen=True, kw_only=True):
    """Kubelet's request to put a volume where one pod finds it."""

    volume_id: str
    target: Path
    block: bool = False
    fs_type: str = ""
    mount_options: tuple[str, ...] = ()
    read_only: bool = False
    pod_uid: str = ""
    attributes: Mapping[str, str] = {}
    """What the pod has written in `volumeAttributes`."""
    kubelet_pid: int
    """The process that has to see the mount."""


class Amount(Struct, frozen=True):
    total: int
    used: int = 0
    available: int = 0


class Usage(Struct, frozen=True):
    space: Amount
    inodes: Amount | None = None
    """None for a block volume, of which only the size is known."""


class Publisher(Protocol):
    """Gives pods their volumes. Each method raises `VolumeError`."""

    async def publish(self, wanted: Publication) -> None: ...

    async def unpublish(self, volume_id: str, target: Path) -> None: ...

    async def usage(self, target: Path) -> Usage: ...

    async def expand(self, volume_id: str, target: Path, size: int) -> int:
        """Let the pod use all of a volume that has grown, and return its size."""


class NewVolume(Struct, frozen=True):
    name: str
    pool: str
    size: int
    claim: str
    """As `namespace/name`."""


class Granted(Struct, frozen=True):
    handle: str
    size: int


class VolumeState(Struct, frozen=True, kw_only=True):
    handle: str
    pool: str
    size: int
    state: str
    """`new`, `in use`, `idle` or `being removed`."""
    claim: str = ""
    scratch_of: str = ""
    """The UID of the pod that a scratch volume lives as long as."""
    targets: tuple[Path, ...] = ()
    usage: Usage | None = None


class Provisioner(Protocol):
    """Grants space and takes it back. Each method raises `VolumeError`."""

    free: Topic[Mapping[str, int] | None]
    """The bytes that claims may have, by pool. None while that is not known."""
    volumes: Topic[tuple[VolumeState, ...]]
    """Those in this node's pools."""

    async def make(self, wanted: Sequence[NewVolume]) -> list[Granted]:
        """Grant all, or raise. After `RefusedError`, `discard` clears what was begun."""

    async def discard(self, unwanted: NewVolume) -> None:
        """Remove what `make` may have made, but only if no pod has ever had it."""

    async def grow(self, handle: str, size: int) -> Granted: ...

    async def remove(self, handle: str) -> None:
        """Destroy a volume with its data, and return when it is known to be gone."""
