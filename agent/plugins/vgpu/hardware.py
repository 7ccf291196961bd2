"""What the plugin needs from NVIDIA's driver, as plain data and one small interface."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from agent.errors import AgentError

MIB = 1 << 20

Defect = Literal["rows", "fabric"]
"""A row of memory could not be remapped, or the NVSwitch fabric is not ready."""


class NvmlError(AgentError):
    """The driver, or one GPU, refused a call."""


class Driver(Struct, frozen=True):
    version: str = ""
    """Such as `570.86.15`."""
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it supports, such as (12, 8)."""


class Instance(Struct, frozen=True, kw_only=True):
    """A MIG device: one compute instance, inside one GPU instance."""

    uuid: str
    parent: str
    """The UUID of its GPU."""
    gpu_instance: int
    compute_instance: int
    profile: str
    """Such as `1g.5gb` or `1g.5gb+me`."""
    placement: tuple[int, int] | None = None
    """The first of its GPU's memory slices, and how many."""
    memory_mib: int
    gpu_slices: int
    compute_slices: int
    multiprocessors: int = 0
    engines: dict[str, int] = {}
    """By kind: `copy`, `decoder`, `encoder`, `jpeg` and `ofa`."""


class Gpu(Struct, frozen=True, kw_only=True):
    """Only the UUID is sure to be known. A fact that the driver does not tell is empty or 0."""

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
    pcie_root: str = ""
    """Such as `pci0000:00`, also from sysfs."""
    index: int = 0
    architecture: str = ""
    brand: str = ""
    compute_capability: tuple[int, int] | None = None
    driver: Driver = Driver()
    mig_capable: bool = False
    instances: tuple[Instance, ...] = ()
    instance: Instance | None = None
    """Set where this record stands for one instance; see `mig.with_instances`."""

    @property
    def position(self) -> tuple[str, int, int]:
        """Sorts GPUs as CUDA's PCI_BUS_ID does, each before its instances."""
        return self.pci_address, self.index, self.instance.gpu_instance if self.instance else -1


class Reading(Struct, frozen=True, kw_only=True):
    """One look at a GPU that answers. What the GPU or the driver cannot tell is None."""

    memory_used_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_milliwatts: int | None = None
    needs_reset: bool | None = None
    process_bytes: Mapping[int, int] = {}
    """GPU memory in use, by process ID."""
    defects: Mapping[Defect, bool] = {}
    uncorrected_errors: int | None = None
    """Of its memory, since the driver was loaded or the GPU was reset."""
    instances: Mapping[str, "Reading"] = {}
    """By UUID. A process on an instance counts there, and not for the GPU."""


class Link(Struct, frozen=True):
    """How two GPUs are connected."""

    nvlinks: int = 0
    """Direct ones, or else as many as both have to an NVSwitch."""
    ancestor: int | None = None
    """NVML's level of their common PCIe ancestor, from 0 (one board) to 50 (across CPUs)."""


class GpuEvent(Struct, frozen=True):
    uuid: str
    kind: Literal["xid", "single_bit", "double_bit"]
    xid: int = 0
    gpu_instance: int | None = None
    compute_instance: int | None = None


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
