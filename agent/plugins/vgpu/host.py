"""Looks after the host's files that container edits name. Everything here blocks.

Nothing that a container has mounted is rewritten in place: its processes have it mapped.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from agent.devices.model import Mount
from agent.host.files import write_atomically
from agent.plugins.vgpu.caches import caches_root, make_cache, open_to_all
from agent.plugins.vgpu.edits import LIBRARY_IN_CONTAINER, HostFiles, cdi_kind
from agent.plugins.vgpu.library import library_problem, library_warning
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.types import Paths

CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class Host(Struct, frozen=True):
    files: HostFiles
    limits_problem: str = ""
    """Why a container would run without the limits that are configured."""
    limits_warning: str = ""
    cdi_specs: str = ""
    """The text of the CDI specs for NVIDIA's GPUs, where container edits rely on them."""
    stale_specs: tuple[str, ...] = ()
    intact_libraries: frozenset[str] = frozenset()
    """Of the limit libraries that holders mount, those that a container can preload."""
    machine: str = ""
    """The server's model."""


def prepare_host(
    settings: VgpuSettings, paths: Paths, mounted: Collection[str], libraries: Collection[str] = ()
) -> Host:
    """Put back what container edits name.

    `mounted` are the host paths in those already given, and `libraries` the limit libraries.
    """
    host = _prepare_files(settings, paths, mounted)
    if not _limit_files(paths)[0].is_file():
        libraries = ()
    intact = frozenset(each for each in libraries if not library_problem(Path(each)))
    host = replace(host, intact_libraries=intact)
    if settings.limit_library:
        host = replace(host, limits_warning=library_warning(settings.limit_library))
    if settings.device_list_strategy == "cdi":
        from agent.plugins.vgpu.cdi import read_specs, stale_specs

        specs = read_specs(paths.cdi_dir, cdi_kind(settings))
        host = replace(host, cdi_specs="".join(specs.values()), stale_specs=(*stale_specs(specs),))
    with contextlib.suppress(OSError):
        machine = (paths.sysfs / "class/dmi/id/product_name").read_text(errors="replace")
        host = replace(host, machine=machine)
    return host


def prepare_container(settings: VgpuSettings, paths: Paths) -> Host:
    """Look at the host for one Allocate call, and make that container's cache directory."""
    host = _prepare_files(settings, paths, ())
    if settings.limit_library and not host.limits_problem:
        cache = caches_root(paths.state_dir) / os.urandom(8).hex()
        with contextlib.suppress(OSError):  # a full disk must not fail the pod
            make_cache(cache)
            host = replace(host, files=replace(host.files, cache=cache))
    return host


def _limit_files(paths: Paths) -> tuple[Path, Path]:
    return paths.state_dir / "vgpu/ld.so.preload", paths.state_dir / "vgpu/lock"


def _prepare_files(settings: VgpuSettings, paths: Paths, mounted: Collection[str]) -> Host:
    (preload, locks), library, problem = _limit_files(paths), settings.limit_library, ""
    if library or str(preload) in mounted:
        try:
            _write_limit_files(preload, locks)
        except OSError as error:
            problem = f"cannot prepare {preload.parent}: {error.strerror}; mend that file system"
    caches = caches_root(paths.state_dir)
    for path in (path for path in map(Path, mounted) if path.parent == caches):
        with contextlib.suppress(OSError):  # it is tried again at the next probe
            make_cache(path)

    files = HostFiles(paths.dev)
    if library:
        mounts = (
            Mount(LIBRARY_IN_CONTAINER, str(library), read_only=True),
            Mount("/etc/ld.so.preload", str(preload), read_only=True),
            Mount("/tmp/vgpulock", str(locks)),
        )
        files = replace(files, limit_mounts=mounts)
    if settings.pass_device_specs:
        nodes = tuple(name for name in CONTROL_NODES if (paths.dev / name).exists())
        minors = {} if settings.mig_strategy == "none" else _mig_minors(paths.proc)
        files = replace(files, control_nodes=nodes, mig_minors=minors)
    return Host(files, limits_problem=(library_problem(library) or problem) if library else "")


def _write_limit_files(preload: Path, locks: Path) -> None:
    if preload.is_dir():
        preload.rmdir()  # the container runtime makes a directory of a mount that it misses
    write_atomically(preload, f"{LIBRARY_IN_CONTAINER}\n".encode())
    open_to_all(locks)


def _mig_minors(proc: Path) -> dict[str, str]:
    try:
        words = (proc / "driver/nvidia-caps/mig-minors").read_text(errors="replace").split()
    except OSError:
        return {}
    return dict(zip(words[::2], words[1::2], strict=False))
