"""The hardware, through the adapters and the rules that the plugins themselves use."""

import contextlib
from collections.abc import Iterator, Sequence

from msgspec import Struct

from agent.config import Config
from agent.devices.model import Device
from agent.manager.findings import Check, Finding
from agent.plugins.fpga import modes, sysfs
from agent.plugins.fpga.settings import FpgaSettings
from agent.plugins.lvm.capacity import partition_pool
from agent.plugins.lvm.tool import LvmTool
from agent.plugins.vgpu.hardware import Gpu, NvmlError, Session
from agent.plugins.vgpu.host import library_problem, library_warning
from agent.plugins.vgpu.nvml import SystemNvml
from agent.plugins.vgpu.partitioning import HIDDEN, idle_overrides, partition_gpu
from agent.plugins.vgpu.pci import nvidia_gpus
from agent.plugins.vgpu.settings import VgpuSettings

vgpu, lvm, fpga = Check("vgpu"), Check("lvm"), Check("fpga")


class Seen(Struct, frozen=True):
    findings: list[Finding]
    devices: Sequence[Device] = ()
    """Those that the plugin would serve."""


def gpus(config: Config) -> Seen:
    """Blocks, for as long as the driver does."""
    settings = config.plugins.vgpu
    if not settings.enabled:
        return Seen([vgpu.ok("switched off")])
    findings = list(_judge_library(settings))
    try:
        with contextlib.closing(SystemNvml().open()) as session:
            described = [_describe(session, index) for index in range(session.count())]
    except NvmlError as error:
        return Seen([*findings, _without_driver(config, str(error))])

    found = [each for each in described if isinstance(each, Gpu)]
    findings += [each for each in described if isinstance(each, Finding)]
    findings += _judge_gpus(found, settings)
    if len(found) == len(described):
        findings += _unknown_to_driver(found, config)
    partitions = [partition for gpu in found if (partition := partition_gpu(gpu, settings)).ids]
    ids = sum(len(partition.ids) for partition in partitions)
    summary = f"{len(partitions)} of {len(found)} GPUs are served, as {ids} IDs"
    devices = [
        Device(name=partition.gpu.uuid, resource=partition.resource) for partition in partitions
    ]
    return Seen(findings or [vgpu.ok(summary)], devices)


def _judge_library(settings: VgpuSettings) -> Iterator[Finding]:
    if library := settings.limit_library:
        if problem := library_problem(library):
            yield vgpu.problem(problem)
        elif warning := library_warning(library):
            yield vgpu.warning(warning)


def _describe(session: Session, index: int) -> Gpu | Finding:
    try:
        return session.describe(index)
    except NvmlError as error:
        remedy = "look for an XID in `dmesg`, then reset the GPU or reboot"
        return vgpu.problem(f"GPU {index} does not answer: {error}", remedy)


def _without_driver(config: Config, cause: str) -> Finding:
    if "mismatch" in cause.lower():
        remedy = "the driver was upgraded under its loaded kernel module: reboot"
        return vgpu.problem(f"NVML refuses: {cause}", remedy)
    if addresses := nvidia_gpus(config.host.sysfs):
        return vgpu.problem(
            f"there is an NVIDIA GPU at {', '.join(addresses)}, but no working driver: {cause}",
            "install and load the driver until `nvidia-smi` works, or switch plugins.vgpu off",
        )
    return vgpu.ok("no NVIDIA GPU and no driver")


def _unknown_to_driver(found: Sequence[Gpu], config: Config) -> Iterator[Finding]:
    """A GPU that fails to start is not unhealthy to NVML, but simply not there."""
    known = {gpu.pci_address for gpu in found}
    if missing := [each for each in nvidia_gpus(config.host.sysfs) if each not in known]:
        yield vgpu.warning(
            f"the driver does not show the NVIDIA GPU at {', '.join(missing)}",
            "look for NVRM in `dmesg`, then reset the GPU or reboot",
        )


def _judge_gpus(found: Sequence[Gpu], settings: VgpuSettings) -> Iterator[Finding]:
    for gpu in found:
        left_out = partition_gpu(gpu, settings).left_out
        if left_out and left_out != HIDDEN:
            # MIG is somebody's choice, and slices of no memory are nobody's.
            make = vgpu.warning if gpu.mig else vgpu.problem
            yield make(f"{gpu.uuid} is left out: {left_out}")
    yield from map(vgpu.warning, idle_overrides(settings, found))


async def pools(config: Config) -> Seen:
    settings = config.plugins.lvm
    if not settings.enabled or not settings.pools:
        return Seen([lvm.ok("no pools" if settings.enabled else "switched off")])
    scan = await LvmTool().scan()
    partitions = [partition_pool(pool, scan, {}) for pool in settings.pools]
    findings = []
    for partition in partitions:
        device = partition.device
        if not device.healthy:
            findings.append(lvm.problem(device.reason))
        elif not partition.offered:
            text = f"{device.name} has nothing left to offer: {device.reason}"
            findings.append(lvm.warning(text, "free some space, or lower `reserved` or `unit`"))
        else:
            findings.append(lvm.ok(f"{device.name}: {device.description}"))
    return Seen(findings, [partition.device for partition in partitions])


def cards(config: Config) -> Seen:
    settings = config.plugins.fpga
    if not settings.enabled:
        return Seen([fpga.ok("switched off")])
    found = sysfs.scan(config.host.sysfs)
    partition = modes.partition(found, settings.mode)
    devices = [unit.device for unit in partition.units]
    findings = [fpga.warning(reason) for reason in partition.left_out]
    findings += [
        fpga.problem(f"{d.name} is unhealthy: {d.reason}") for d in devices if not d.healthy
    ]
    if settings.mode == "region":
        findings += _bitstreams(found, settings)
    summary = f"{len(devices)} served in mode {settings.mode}" if found else "no card"
    return Seen(findings or [fpga.ok(summary)], devices)


def _bitstreams(found: Sequence[sysfs.Card], settings: FpgaSettings) -> Iterator[Finding]:
    for interface in sorted({card.interface_id for card in found if card.interface_id}):
        directory = settings.bitstream_dir / interface
        if not any(path.suffix in (".gbs", ".aocx") for path in directory.glob("*")):
            yield fpga.problem(
                f"there is no bitstream in {directory}, so those cards cannot be programmed",
                "put them there as <AFU ID>.gbs, or correct plugins.fpga.bitstreamDir",
            )
