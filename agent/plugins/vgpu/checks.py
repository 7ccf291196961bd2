"""What `doctor` checks for GPUs: the driver, each GPU, and the container runtime."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from fnmatch import fnmatchcase
from pathlib import Path

from agent.aio.threads import in_thread
from agent.devices.checks import FindRuntime, PluginChecks, Seen
from agent.devices.model import Device
from agent.host.container_runtime import Runtime, read_toml
from agent.manager.findings import Check, Finding
from agent.plugins.vgpu import predecessor
from agent.plugins.vgpu.cdi import read_specs, stale_specs
from agent.plugins.vgpu.edits import cdi_kind
from agent.plugins.vgpu.hardware import Gpu, NvmlError, Session
from agent.plugins.vgpu.health import DEFECT_REASONS
from agent.plugins.vgpu.labels import product_of
from agent.plugins.vgpu.library import library_problem, library_warning
from agent.plugins.vgpu.mig import with_instances
from agent.plugins.vgpu.nvml import SystemNvml
from agent.plugins.vgpu.partitioning import (
    INTENDED,
    Partition,
    gpu_named_by,
    idle_overrides,
    one_kind_each,
    partition_gpu,
)
from agent.plugins.vgpu.pci import nvidia_gpus
from agent.plugins.vgpu.settings import DRIVER, MIG_RESOURCE_PREFIX, VgpuSettings

TOOLKIT_SETTINGS = Path("/etc/nvidia-container-runtime/config.toml")
_AS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
_BY_ENVVAR = "accept-nvidia-visible-devices-envvar-when-unprivileged"

vgpu, runtime, cdi = Check("vgpu"), Check("runtime"), Check("cdi")


class VgpuChecks(PluginChecks[VgpuSettings]):
    async def hardware(self) -> Seen:
        return await in_thread(self._ask_driver, name="vgpu")

    def uses_cdi(self) -> bool:
        return self.settings.device_list_strategy == "cdi" or self.settings.uses_dra

    def runtime(self, find_runtime: FindRuntime, devices: Sequence[Device]) -> Iterator[Finding]:
        if self.settings.uses_dra:
            yield from self.cdi_directory(find_runtime)
        if self.settings.device_list_strategy == "cdi":
            yield from self._cdi_specs(devices)
            return
        yield from _nvidia_runtime(find_runtime(), self.paths.dev)
        as_mounts = self.settings.device_list_strategy == "volume-mounts"
        if as_mounts and read_toml(TOOLKIT_SETTINGS).get(_AS_MOUNTS) is not True:
            yield runtime.problem(
                "NVIDIA's runtime ignores GPUs that are named by mounts",
                f"set {_AS_MOUNTS} = true in {TOOLKIT_SETTINGS}",
            )
        if not as_mounts and read_toml(TOOLKIT_SETTINGS).get(_BY_ENVVAR) is False:
            yield runtime.problem(
                "NVIDIA's runtime ignores NVIDIA_VISIBLE_DEVICES, so containers start without GPUs",
                "set plugins.vgpu.deviceListStrategy to cdi or volume-mounts, "
                f"or {_BY_ENVVAR} = true in {TOOLKIT_SETTINGS}",
            )

    def is_rival_socket(self, socket: str, resource: str) -> bool:
        if resource.startswith(MIG_RESOURCE_PREFIX):
            return fnmatchcase(socket, predecessor.MIG_SOCKETS)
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
                findings += _defects(session, described)
        except NvmlError as error:
            return Seen([*findings, _without_driver(sysfs, str(error))])

        found = [each for each in described if isinstance(each, Gpu)]
        findings += [each for each in described if isinstance(each, Finding)]
        partitions = [partition_gpu(gpu, settings) for gpu in with_instances(found)]
        if settings.mig_strategy == "single":
            partitions = one_kind_each(partitions)
        findings += _judge_gpus(partitions, settings)
        if len(found) == len(described):
            findings += _unknown_to_driver(found, sysfs)
        served = [partition for partition in partitions if partition.ids]
        findings += _mixed_models(served)
        ids = sum(len(partition.ids) for partition in served)
        cards = {p.gpu.instance.parent if p.gpu.instance else p.gpu.uuid for p in served}
        summary = f"{len(cards)} of {len(found)} GPUs are served, as {ids} IDs"
        devices = [Device(name=each.gpu.uuid, resource=each.resource) for each in served]
        return Seen(findings or [vgpu.ok(summary)], devices)

    def _cdi_specs(self, devices: Sequence[Device]) -> Iterator[Finding]:
        if self.settings.generate_cdi_spec:
            if not shutil.which("nvidia-ctk"):
                text = "generateCdiSpec is on, and nvidia-ctk is not on the PATH"
                yield cdi.problem(text, "install NVIDIA's container toolkit")
            return
        kind = cdi_kind(self.settings)
        specs = read_specs(self.paths.cdi_dir, kind)
        yield from map(cdi.problem, stale_specs(specs))
        if unnamed := [each.name for each in devices if each.name not in "".join(specs.values())]:
            yield cdi.problem(
                f"no CDI spec of kind {kind} names {', '.join(unnamed)}",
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


def _defects(session: Session, described: Sequence[Gpu | Finding]) -> Iterator[Finding]:
    for gpu in (each for each in described if isinstance(each, Gpu)):
        with contextlib.suppress(NvmlError):
            for defect, present in session.read(gpu.index).defects.items():
                if present:
                    yield vgpu.problem(f"{gpu.uuid}: {DEFECT_REASONS[defect]}")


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
    if "" in known:
        return  # a GPU that does not tell its address may be any of them
    if missing := [each for each in nvidia_gpus(sysfs) if each not in known]:
        yield vgpu.warning(
            f"the driver does not show the NVIDIA GPU at {', '.join(missing)}",
            "look for NVRM in `dmesg`, then reset the GPU or reboot",
        )


def _judge_gpus(partitions: Sequence[Partition], settings: VgpuSettings) -> Iterator[Finding]:
    for each in partitions:
        if each.left_out and each.left_out not in INTENDED:
            # MIG is somebody's choice, and slices of no memory are nobody's.
            chosen = each.gpu.mig or each.gpu.instance or settings.mig_strategy == "single"
            make = vgpu.warning if chosen else vgpu.problem
            yield make(f"{each.gpu.uuid} is left out: {each.left_out}")
    yield from map(vgpu.warning, idle_overrides(settings, [each.gpu for each in partitions]))


def _mixed_models(served: Sequence[Partition]) -> Iterator[Finding]:
    models: dict[str, set[str]] = defaultdict(set)
    for each in (each for each in served if each.gpu.model and each.resource != DRIVER.name):
        models[each.resource].add(product_of(each.gpu))
    for resource, names in models.items():
        if len(names) > 1:
            yield vgpu.warning(
                f"{resource} mixes {' and '.join(sorted(names))}, so a pod that selects this "
                "node by its product label can get another model",
                "give each model a resourceName of its own in plugins.vgpu.overrides",
            )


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
