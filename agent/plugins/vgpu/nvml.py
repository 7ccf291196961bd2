"""The one place that calls NVML, through nvidia-ml-py. Everything here blocks.

The library is unloaded when its last user closes it. After a driver upgrade the copy in memory
would otherwise refuse the new kernel module for as long as the agent runs.
"""

import _ctypes
import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, Literal, TypeVar

from agent.plugins.vgpu.hardware import MIB, Gpu, GpuEvent, Link, NvmlError, Reading, Session
from agent.plugins.vgpu.settings import PciAddress

T = TypeVar("T")

LIBRARY = "libnvidia-ml.so.1"
EVENT_KINDS: dict[int, Literal["xid", "single_bit", "double_bit"]] = {
    0x1: "single_bit",
    0x2: "double_bit",
    0x8: "xid",
}
# Reset, reboot, drain and reset, bus reset, system reboot. The rest concern only the fabric.
RESET_ACTIONS = {1, 2, 4, 6, 7}


class _Library:
    """Counts the users of pynvml, which keeps the loaded library in a global of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextlib.contextmanager
    def loaded(self) -> Iterator[Any]:
        with self._lock:
            # Loading comes first, so that a node without GPUs never pays for the import.
            library = None if self._users else _load()
            import pynvml

            pynvml.nvmlLib = library or pynvml.nvmlLib
            self._users += 1
        try:
            yield pynvml
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    library, pynvml.nvmlLib = pynvml.nvmlLib, None
                    pynvml._nvmlGetFunctionPointer_cache.clear()
                    _ctypes.dlclose(library._handle)


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise NvmlError(str(error)) from None


_library = _Library()


class SystemNvml:
    def open(self) -> Session:
        with contextlib.ExitStack() as cleanup:
            nvml = cleanup.enter_context(_library.loaded())
            try:
                nvml.nvmlInit()
            except nvml.NVMLError as error:
                raise NvmlError(str(error)) from None
            return _Session(nvml, cleanup.pop_all())


class _Session:
    def __init__(self, nvml: Any, cleanup: contextlib.ExitStack) -> None:
        self._nvml = nvml
        self._cleanup = cleanup
        self._idle = threading.Condition()
        self._calls = 0
        self._closing = False
        self._watched: dict[int | None, str] = {}  # UUIDs, by the address of their handle
        self._events: Any = None
        with contextlib.suppress(nvml.NVMLError):
            self._events = nvml.nvmlEventSetCreate()

    def count(self) -> int:
        with self._calling() as nvml:
            return int(nvml.nvmlDeviceGetCount())

    def describe(self, index: int) -> Gpu:
        with self._calling() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            return Gpu(
                uuid=uuid,
                model=nvml.nvmlDeviceGetName(handle),
                pci_address=self._address(handle),
                memory_mib=nvml.nvmlDeviceGetMemoryInfo(handle).total // MIB,
                minor=self._optional(nvml.nvmlDeviceGetMinorNumber, handle),
                mig=self._in_mig_mode(handle),
                reports_events=self._watch(handle, uuid),
            )

    def read(self, index: int) -> Reading:
        with self._calling() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            rates = self._optional(nvml.nvmlDeviceGetUtilizationRates, handle)
            processes = [
                *(self._optional(nvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or ()),
                *(self._optional(nvml.nvmlDeviceGetComputeRunningProcesses_v3, handle) or ()),
            ]
            return Reading(
                memory_used_bytes=nvml.nvmlDeviceGetMemoryInfo(handle).used,
                utilization_percent=None if rates is None else rates.gpu,
                temperature_celsius=self._optional(nvml.nvmlDeviceGetTemperature, handle, 0),
                power_milliwatts=self._optional(nvml.nvmlDeviceGetPowerUsage, handle),
                needs_reset=self._optional(self._needs_reset, handle),
                process_bytes={p.pid: p.usedGpuMemory for p in processes if p.usedGpuMemory},
            )

    def links(self, indexes: Sequence[int]) -> Mapping[tuple[int, int], Link]:
        with self._calling() as nvml:
            handles, addresses, peers, links = {}, {}, {}, {}
            for index in indexes:
                with contextlib.suppress(nvml.NVMLError):
                    handle = nvml.nvmlDeviceGetHandleByIndex(index)
                    addresses[index] = self._address(handle)
                    handles[index], peers[index] = handle, self._nvlink_peers(handle)
            for a, b in combinations(handles, 2):
                ancestor = None
                with contextlib.suppress(nvml.NVMLError):
                    ancestor = nvml.nvmlDeviceGetTopologyCommonAncestor(handles[a], handles[b])
                links[a, b] = Link(peers[a][addresses[b]], ancestor)
            return links

    def wait(self, seconds: float) -> GpuEvent | None:
        with self._calling() as nvml:
            try:
                event = nvml.nvmlEventSetWait(self._events, int(seconds * 1000))
            except nvml.NVMLError_Timeout:
                return None
            if event.eventType not in EVENT_KINDS:
                return None
            # A GPU that has fallen off the bus can no longer be asked for its name.
            uuid = self._watched.get(_pointer(event.device)) or nvml.nvmlDeviceGetUUID(event.device)
            return GpuEvent(uuid, EVENT_KINDS[event.eventType], event.eventData)

    def close(self) -> None:
        with self._idle:
            self._closing = True
            self._idle.wait_for(lambda: not self._calls)
        with self._cleanup:
            if self._events is not None:
                with contextlib.suppress(self._nvml.NVMLError):
                    self._nvml.nvmlEventSetFree(self._events)
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        """Keep the library loaded during a call, and translate its errors."""
        with self._idle:
            if self._closing:
                raise NvmlError("NVML has been shut down")
            self._calls += 1
        try:
            yield self._nvml
        except (self._nvml.NVMLError, ValueError) as error:  # the latter for garbled text
            raise NvmlError(str(error)) from None
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify()

    def _optional(self, call: Callable[..., T], *arguments: object) -> T | None:
        """Make a call that a GPU in good health may refuse, or an older library may lack."""
        try:
            return call(*arguments)
        except (self._nvml.NVMLError_GpuIsLost, self._nvml.NVMLError_ResetRequired):
            raise
        except self._nvml.NVMLError:
            return None

    def _address(self, handle: Any) -> str:
        return str(PciAddress.parse(self._nvml.nvmlDeviceGetPciInfo(handle).busId))

    def _in_mig_mode(self, handle: Any) -> bool:
        try:
            return bool(self._nvml.nvmlDeviceGetMigMode(handle)[0])
        except (self._nvml.NVMLError_NotSupported, self._nvml.NVMLError_FunctionNotFound):
            return False

    def _watch(self, handle: Any, uuid: str) -> bool:
        if self._events is not None and self._watched.get(_pointer(handle)) != uuid:
            with contextlib.suppress(self._nvml.NVMLError):
                if mask := self._nvml.nvmlDeviceGetSupportedEventTypes(handle) & sum(EVENT_KINDS):
                    self._nvml.nvmlDeviceRegisterEvents(handle, mask, self._events)
                    self._watched[_pointer(handle)] = uuid
        return _pointer(handle) in self._watched

    def _needs_reset(self, handle: Any) -> bool | None:
        field = self._nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        (action,) = self._nvml.nvmlDeviceGetFieldValues(handle, [field])
        return None if action.nvmlReturn else action.value.uiVal in RESET_ACTIONS

    def _nvlink_peers(self, handle: Any) -> Counter[str]:
        peers: Counter[str] = Counter()
        for link in range(self._nvml.NVML_NVLINK_MAX_LINKS):
            # The far end of a link to a switch may have no PCI address.
            with contextlib.suppress(self._nvml.NVMLError, ValueError):
                if self._nvml.nvmlDeviceGetNvLinkState(handle, link):
                    remote = self._nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link)
                    peers[PciAddress.parse(remote.busId)] += 1
        return peers


def _pointer(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
