"""Decides which events are faults, and when a fault is over. Pure.

Times are `time.monotonic`, which runs on through a restart of the agent; a reboot ends all faults.
"""

from msgspec import Struct
from msgspec.structs import replace

from agent.plugins.vgpu.hardware import Defect, GpuEvent, Reading
from agent.plugins.vgpu.settings import HealthSettings

XID_MEANINGS = {
    46: "stopped processing",
    48: "double-bit ECC error",
    62: "internal micro-controller halted",
    63: "memory row remapped",
    64: "memory row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    92: "high rate of single-bit ECC errors",
    94: "contained ECC error",
    95: "uncontained ECC error",
    110: "security fault",
    119: "GSP timeout",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "initialisation failed",
    155: "NVLink error",
    156: "resource retirement",
    158: "fatal timeout",
}

# These last for as long as the GPU reports them, and no `uncordon` clears one.
DEFECT_REASONS: dict[Defect, str] = {
    "rows": "a row of its memory could not be remapped; have the GPU replaced",
    "fabric": "its NVSwitch fabric is not ready; see `systemctl status nvidia-fabricmanager`",
}


class Fault(Struct, frozen=True, kw_only=True):
    cause: str
    grave: bool
    at: float
    uncordons: int
    """How often the GPU had been uncordoned by then."""
    reset_asked: bool = False
    """The driver has asked for a reset. When it stops asking, there has been one."""

    def explain(self, uuid: str, settings: HealthSettings) -> str:
        if self.grave:
            return f"{self.cause}; reset the GPU, reboot, or run `device-agent uncordon {uuid}`"
        return f"{self.cause}; passes after {settings.quiet_period} without another fault"


def after_event(
    fault: Fault | None, event: GpuEvent, settings: HealthSettings, *, now: float, uncordons: int
) -> Fault | None:
    if fault and fault.grave:
        return fault  # the first grave event is the cause, and later ones are its effects
    if event.kind == "double_bit":
        return Fault(cause=XID_MEANINGS[48], grave=True, at=now, uncordons=uncordons)
    if event.kind == "single_bit" or settings.ignores(event.xid):
        return fault
    meaning = XID_MEANINGS.get(event.xid)
    cause = f"XID {event.xid} ({meaning})" if meaning else f"XID {event.xid}"
    return Fault(cause=cause, grave=event.xid in settings.grave_xids, at=now, uncordons=uncordons)


def after_probe(
    fault: Fault | None, reading: Reading, settings: HealthSettings, *, now: float, uncordons: int
) -> Fault | None:
    """Take in a probe that the GPU has answered."""
    if reading.needs_reset:
        if fault:
            return replace(fault, grave=True, reset_asked=True)
        cause = "the driver asks for a reset"
        return Fault(cause=cause, grave=True, at=now, uncordons=uncordons, reset_asked=True)
    if fault is None or (fault.reset_asked and reading.needs_reset is False):
        return None
    return fault if fault.grave or now - fault.at < settings.quiet_period else None
