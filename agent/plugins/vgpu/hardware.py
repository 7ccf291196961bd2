"""What the plugin needs from NVIDIA's driver, as plain data and one small interface."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from agent.errors import AgentError

MIB = 1 << 20


class NvmlError(AgentError):
    """The driver, or one GPU, refused a call."""


class Gpu(Struct, frozen=True, kw_only=True):
    uuid: str
    model: str
    pci_address: str
    """As sysfs writes it: `0000:1a:00.0`."""
    memory_mib: int
    minor: int | None = None
    """The number in `/dev/nvidia<minor>`."""
    mig: bool = False
    reports_events: bool = True
    numa_node: int | None = None
    """NVML does not know it; it is filled in from sysfs."""


class Reading(Struct, frozen=True, kw_only=True):
    """One look at a GPU that answers. What the GPU or the driver cannot tell is None."""

    memory_used_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_milliwatts: int | None = None
    needs_reset: bool | None = None
    process_bytes: Mapping[int, int] = {}
    """GPU memory in use, by process ID."""


class Link(Struct, frozen=True):
    """How two GPUs are connected."""

    nvlinks: int = 0
    ancestor: int | None = None
    """NVML's level of their common PCIe ancestor, from 0 (one board) to 50 (across CPUs)."""


class GpuEvent(Struct, frozen=True):
    uuid: str
    kind: Literal["xid", "single_bit", "double_bit"]
    xid: int = 0


class Session(Protocol):
    """An open NVML. Every method blocks, may raise `NvmlError`, and is called from any thread."""

    def count(self) -> int: ...

    def describe(self, index: int) -> Gpu:
        """Say what the GPU is, and from now on report its events."""

    def read(self, index: int) -> Reading: ...

    def links(self, indexes: Sequence[int]) -> Mapping[tuple[int, int], Link]:
        """Say what is known of each pair, once per pair."""

    def wait(self, seconds: float) -> GpuEvent | None:
        """Return the next event, or None if none came in time."""

    def close(self) -> None:
        """Return once the driver has been let go."""


class Nvml(Protocol):
    def open(self) -> Session:
        """Raise `NvmlError` while there is no library or no driver. Blocks."""
