"""Whether containers are run as we rely on: NVIDIA's runtime, CDI, and the pods' cgroups."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.config import Config
from agent.controllers.node_resource.local import cgroups
from agent.doctor.devices import Seen
from agent.host.container_runtime import Runtime, find_runtime, read_toml
from agent.host.files import unwritable
from agent.manager.findings import Check, Finding
from agent.plugins.vgpu.edits import CDI_KIND
from agent.plugins.vgpu.host import prepare_host

TOOLKIT_SETTINGS = Path("/etc/nvidia-container-runtime/config.toml")
_AS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"

runtime, cdi = Check("runtime"), Check("cdi")


def check(config: Config, gpus: Seen, cards: Seen, version: str) -> Iterator[Finding]:
    """`version` is as the Node has it, like `containerd://1.7.24`, or empty."""
    strategy = config.plugins.vgpu.device_list_strategy if gpus.devices else None
    programs_cards = bool(cards.devices) and config.plugins.fpga.mode == "region"
    if not strategy and not programs_cards:
        return
    found = find_runtime(config.host.proc, version)
    if strategy in ("envvar", "volume-mounts"):
        yield from _nvidia(found, config.host.dev)
    if strategy == "volume-mounts" and read_toml(TOOLKIT_SETTINGS).get(_AS_MOUNTS) is not True:
        yield runtime.problem(
            "NVIDIA's runtime ignores GPUs that are named by mounts",
            f"set {_AS_MOUNTS} = true in {TOOLKIT_SETTINGS}",
        )
    if strategy == "cdi" or programs_cards:
        findings = [
            *_cdi_in_runtime(found),
            *(_gpu_specs(config, gpus) if strategy == "cdi" else ()),
            *(_our_specs(config.host.cdi_dir, found) if programs_cards else ()),
        ]
        yield from findings or [cdi.ok("nothing stands in the way of CDI devices")]


def check_cgroups(config: Config) -> Iterator[Finding]:
    settings = config.controllers.node_resource
    if settings.enabled and settings.source == "local":
        layout = cgroups.detect(config.host.sysfs, settings.cgroup_root)
        yield Check("cgroups").ok(f"kubelet's pods are found: {layout}")


def _nvidia(found: Runtime | None, dev: Path) -> Iterator[Finding]:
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


def _cdi_in_runtime(found: Runtime | None) -> Iterator[Finding]:
    if found and found.cdi is False:
        yield cdi.problem(
            f"CDI is off in {found.name}, which then ignores CDI devices",
            f"set enable_cdi = true for the CRI plugin in {found.settings}, and restart it",
        )
    elif found and found.cdi is None:
        yield cdi.warning(
            f"{found.settings} does not switch CDI on, and before containerd 2.0 it is off",
            "set enable_cdi = true for the CRI plugin there, and restart containerd",
        )


def _gpu_specs(config: Config, gpus: Seen) -> Iterator[Finding]:
    # Without a limit library there is nothing to prepare, and the specs are only read.
    settings = replace(config.plugins.vgpu, limit_library=None)
    specs = prepare_host(settings, config.paths, mounted=()).cdi_specs
    if unnamed := [device.name for device in gpus.devices if device.name not in specs]:
        yield cdi.problem(
            f"no CDI spec of kind {CDI_KIND} names {', '.join(unnamed)}",
            f"run `nvidia-ctk cdi generate --output {config.host.cdi_dir}/nvidia.yaml`",
        )


def _our_specs(directory: Path, found: Runtime | None) -> Iterator[Finding]:
    if obstacle := unwritable(directory):
        yield cdi.problem(f"host.cdiDir {directory} {obstacle}; mend that, or set another")
    if found and directory.resolve() not in map(Path.resolve, found.cdi_dirs):
        read = ", ".join(map(str, found.cdi_dirs))
        text = f"{found.name} reads CDI specs in {read}, and not in {directory}"
        yield cdi.problem(text, "set host.cdiDir to one of those")
