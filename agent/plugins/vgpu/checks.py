"""What `doctor` checks for GPUs: the driver, each GPU, and the container runtime."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from msgspec.structs import replace

from agent.aio.threads import in_thread
from agent.devices.checks import FindRuntime, PluginChecks, Seen
from agent.devices.model import Device
from agent.host.container_runtime import Runtime, read_toml
from agent.manager.findings import Check, Finding
from agent.plugins.vgpu import predecessor
from agent.plugins.vgpu.edits import CDI_KIND
from agent.plugins.vgpu.hardware import Gpu, NvmlError, Session
from agent.plugins.vgpu.host import library_problem, library_warning, prepare_host
from agent.plugins.vgpu.nvml import SystemNvml
from agent.plugins.vgpu.partitioning import HIDDEN, gpu_named_by, idle_overrides, partition_gpu
from agent.plugins.vgpu.pci import nvidia_gpus
from agent.plugins.vgpu.settings import VgpuSettings

TOOLKIT_SETTINGS = Path("/etc/nvidia-container-runtime/config.toml")
_AS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"

vgpu, runtime, cdi = Check("vgpu"), Check("runtime"), Check("cdi")


class VgpuChecks(PluginChecks[VgpuSettings]):
    async def hardware(self) -> Seen:
        return await in_thread(self._ask_driver, name="vgpu")

    def uses_cdi(self) -> bool:
        return self.settings.device_list_strategy == "cdi"

    def runtime(self, find_runtime: FindRuntime, devices: Sequence[Device]) -> Iterator[Finding]:
        if self.uses_cdi():
            yield from self._cdi_specs(devices)
            return
        yield from _nvidia_runtime(find_runtime(), self.paths.dev)
        as_mounts = self.settings.device_list_strategy == "volume-mounts"
        if as_mounts and read_toml(TOOLKIT_SETTINGS).get(_AS_MOUNTS) is not True:
            yield runtime.problem(
                "NVIDIA's runtime ignores GPUs that are named by mounts",
                f"set {_AS_MOUNTS} = true in {TOOLKIT_SETTINGS}",
            )

    def is_rival_socket(self, socket: str, resource: str) -> bool:
        return socket in predecessor.SOCKETS and resource in predecessor.RESOURCES

    def is_own_id(self, device_id: str, device_names: Set[str]) -> bool:
        return gpu_named_by(device_id) in device_names

    def _ask_driver(self) -> Seen:
        """Blocks, for as long as the driver does."""
        settings, sysfs = self.settings, self.paths.sysfs
        findings = list(_judge_library(settings))
        try:
            with contextlib.closing(SystemNvml().open()) as session:
                described = [_describe(session, index) for index in range(session.count())]
        except NvmlError as error:
            return Seen([*findings, _without_driver(sysfs, str(error))])

        found = [each for each in described if isinstance(each, Gpu)]
        findings += [each for each in described if isinstance(each, Finding)]
        findings += _judge_gpus(found, settings)
        if len(found) == len(described):
            findings += _unknown_to_driver(found, sysfs)
        served = [each for gpu in found if (each := partition_gpu(gpu, settings)).ids]
        ids = sum(len(partition.ids) for partition in served)
        summary = f"{len(served)} of {len(found)} GPUs are served, as {ids} IDs"
        devices = [Device(name=each.gpu.uuid, resource=each.resource) for each in served]
        return Seen(findings or [vgpu.ok(summary)], devices)

    def _cdi_specs(self, devices: Sequence[Device]) -> Iterator[Finding]:
        # Without a limit library there is nothing to prepare, and the specs are only read.
        settings = replace(self.settings, limit_library=None)
        specs = prepare_host(settings, self.paths, mounted=()).cdi_specs
        if unnamed := [device.name for device in devices if device.name not in specs]:
            yield cdi.problem(
                f"no CDI spec of kind {CDI_KIND} names {', '.join(unnamed)}",
                f"run `nvidia-ctk cdi generate --output {self.paths.cdi_dir}/nvidia.yaml`",
            )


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


def _without_driver(sysfs: Path, cause: str) -> Finding:
    if "mismatch" in cause.lower():
        remedy = "the driver was upgraded under its loaded kernel module: reboot"
        return vgpu.problem(f"NVML refuses: {cause}", remedy)
    if addresses := nvidia_gpus(sysfs):
        return vgpu.problem(
            f"there is an NVIDIA GPU at {', '.join(addresses)}, but no working driver: {cause}",
            "install and load the driver until `nvidia-smi` works, or switch plugins.vgpu off",
        )
    return vgpu.ok("no NVIDIA GPU and no driver")


def _unknown_to_driver(found: Sequence[Gpu], sysfs: Path) -> Iterator[Finding]:
    """A GPU that fails to start is not unhealthy to NVML, but simply not there."""
    known = {gpu.pci_address for gpu in found}
    if missing := [each for each in nvidia_gpus(sysfs) if each not in known]:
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


def _nvidia_runtime(found: Runtime | None, dev: Path) -> Iterator[Finding]:
    if found is None:
        if not shutil.which("nvidia-container-runtime"):
            text = "neither containerd nor CRI-O runs, and there is no nvidia-container-runtime"
            yield runtime.warning(text, "install NVIDIA's container toolkit")
        return
    remedy = (
        f"install NVIDIA's container toolkit, run `nvidia-ctk runtime configure "
        f"--runtime={found.name} --set-as-default`, and restart {found.name}"
    )
    if found.nvidia_hook:
        yield runtime.ok(f"{found.name} runs NVIDIA's hook, {found.nvidia_hook}")
    elif not found.nvidia_handlers:
        # Where the driver's nodes are elsewhere, as with a driver in a container, GPUs may reach
        # containers by ways that these settings do not show.
        sure = (dev / "nvidiactl").is_char_device()
        make, verb = (runtime.problem, "would") if sure else (runtime.warning, "may")
        text = f"{found.settings} has no NVIDIA runtime, so containers {verb} start without GPUs"
        yield make(text, remedy)
    elif found.default_handler not in found.nvidia_handlers:
        yield runtime.warning(
            f"NVIDIA's runtime is not the default in {found.settings}",
            f"give GPU pods a runtimeClassName for {found.nvidia_handlers[0]}, or make it so",
        )
    else:
        yield runtime.ok(f"NVIDIA's runtime is the default of {found.name}")
