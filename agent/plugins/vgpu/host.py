"""Looks after the host's files that container edits name. Everything here blocks.

Nothing that a container has mounted is rewritten in place: its processes have it mapped.
"""

import contextlib
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct

from agent.devices.model import Mount
from agent.host.files import write_atomically
from agent.plugins.vgpu.edits import CDI_KIND, LIBRARY_IN_CONTAINER, HostFiles
from agent.plugins.vgpu.settings import VgpuSettings
from agent.settings.types import Paths

CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
STATIC_CDI_DIR = Path("/etc/cdi")


class Host(Struct, frozen=True):
    files: HostFiles
    limits_problem: str = ""
    """Why a container would run without the limits that are configured."""
    limits_warning: str = ""
    cdi_specs: str = ""
    """The text of the CDI specs for NVIDIA's GPUs, where container edits rely on them."""


def prepare_host(settings: VgpuSettings, paths: Paths, mounted: Collection[str]) -> Host:
    """Put back what container edits name. `mounted` are the host paths in those already given."""
    preload, locks = paths.state_dir / "vgpu/ld.so.preload", paths.state_dir / "vgpu/lock"
    library, problem = settings.limit_library, ""
    if library or str(preload) in mounted:
        try:
            _write_limit_files(preload, locks)
        except OSError as error:
            problem = f"cannot prepare {preload.parent}: {error.strerror}; mend that file system"

    mounts: tuple[Mount, ...] = ()
    if library:
        mounts = (
            Mount(LIBRARY_IN_CONTAINER, str(library), read_only=True),
            Mount("/etc/ld.so.preload", str(preload), read_only=True),
            Mount("/tmp/vgpulock", str(locks)),
        )
    nodes = CONTROL_NODES if settings.pass_device_specs else ()
    return Host(
        HostFiles(paths.dev, tuple(name for name in nodes if (paths.dev / name).exists()), mounts),
        limits_problem=(library_problem(library) or problem) if library else "",
        limits_warning=library_warning(library) if library else "",
        cdi_specs="".join(_cdi_specs(paths)) if settings.device_list_strategy == "cdi" else "",
    )


def library_problem(library: Path) -> str:
    """A library that cannot be preloaded costs a container one warning, and all its limits."""
    try:
        mode = library.stat().st_mode
        if not stat.S_ISREG(mode):
            return f"limitLibrary {library} is not a regular file; put libvgpu.so there"
        if not mode & stat.S_IROTH:
            return f"limitLibrary {library} is not readable by every user; run chmod a+r on it"
    except OSError as error:
        return f"limitLibrary {library} cannot be read: {error.strerror}; put libvgpu.so there"
    return ""


def library_warning(library: Path) -> str:
    """Warn of a file that does not look like a library. It is served all the same."""
    with contextlib.suppress(OSError):
        if library.is_file():  # opening a FIFO would never return
            with library.open("rb") as file:
                if file.read(4) != b"\x7fELF":
                    return (
                        f"limitLibrary {library} does not look like a shared library, so "
                        "containers may run without limits; put libvgpu.so there"
                    )
    return ""


def _write_limit_files(preload: Path, locks: Path) -> None:
    if preload.is_dir():
        preload.rmdir()  # the container runtime makes a directory of a mount that it misses
    write_atomically(preload, f"{LIBRARY_IN_CONTAINER}\n".encode())
    locks.mkdir(exist_ok=True)
    # Not sticky: a container must be able to remove the lock that another user's left behind.
    if stat.S_IMODE(locks.stat().st_mode) != 0o777:
        locks.chmod(0o777)


def _cdi_specs(paths: Paths) -> Iterator[str]:
    for directory in (paths.cdi_dir, STATIC_CDI_DIR):
        for spec in (*directory.glob("*.yaml"), *directory.glob("*.json")):
            with contextlib.suppress(OSError):
                text = spec.read_text(errors="replace")
                # NVIDIA's plugin writes a kind of its own, which ends in the same words.
                if CDI_KIND in text.replace(f".{CDI_KIND}", ""):
                    yield text
