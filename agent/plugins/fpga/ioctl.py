"""The one request that we make of a driver: partial reconfiguration of a port."""

import ctypes
import os

from agent.errors import AgentError
from agent.plugins.fpga.sysfs import DFL, Driver

DFL_PORT_PR = 0xB680
OPAE_PORT_PR = 0xB580

_COMMON_FIELDS = (
    ("argsz", ctypes.c_uint32),
    ("flags", ctypes.c_uint32),
    ("port_id", ctypes.c_uint32),
    ("buffer_size", ctypes.c_uint32),
    ("buffer_address", ctypes.c_uint64),
)
_OPAE_STATUS_BITS = (
    "operation error",
    "CRC error",
    "incompatible bitstream",
    "IP protocol error",
    "FIFO overflow",
    "timeout",
    "secure load error",
)


class DflPortPr(ctypes.Structure):
    """`struct dfl_fpga_fme_port_pr` of `linux/fpga-dfl.h`."""

    _fields_ = _COMMON_FIELDS


class OpaePortPr(ctypes.Structure):
    _fields_ = (*_COMMON_FIELDS, ("status", ctypes.c_uint64))


class LoadError(AgentError):
    """The driver or the hardware refused the bitstream."""


def load_port(fme: int, driver: Driver, port_index: int, payload: memoryview) -> None:
    """Program a port through the open FME. Blocks until the load has ended."""
    number, layout = (DFL_PORT_PR, DflPortPr) if driver is DFL else (OPAE_PORT_PR, OpaePortPr)
    start = ctypes.c_char.from_buffer(payload)
    request = layout(
        argsz=ctypes.sizeof(layout),
        port_id=port_index,
        buffer_size=len(payload),
        buffer_address=ctypes.addressof(start),
    )
    # Not fcntl.ioctl: it works on a copy, and may drop the status when the call fails.
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.ioctl(fme, ctypes.c_ulong(number), ctypes.byref(request)) < 0
    causes = [os.strerror(ctypes.get_errno())] if failed else []
    status = getattr(request, "status", 0)
    causes += [cause for bit, cause in enumerate(_OPAE_STATUS_BITS) if status >> bit & 1]
    if causes:
        raise LoadError(", ".join(causes))
