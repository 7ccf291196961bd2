"""Reads the settings of the containerd or CRI-O that runs on this host.

The process says where they are, which covers the distributions that bring a containerd of their
own. Its program is never run: a name in /proc proves nothing.
"""

import contextlib
import glob
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from agent.errors import AgentError

DEFAULT_SETTINGS = {"containerd": "/etc/containerd/config.toml", "crio": "/etc/crio/crio.conf"}
DEFAULT_CDI_DIRS = ("/etc/cdi", "/var/run/cdi")
DEFAULT_HOOK_DIRS = ("/usr/share/containers/oci/hooks.d",)
# The names of containerd's CRI plugin in versions 1, 2 and 3 of its file.
_CRI_PLUGINS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")

Table = dict[str, Any]


class Runtime(Struct, frozen=True, kw_only=True):
    name: str
    settings: Path
    replaced: Path | None = None
    """A file whose settings for the CRI are void, because `settings` was imported over it."""
    nvidia_handlers: tuple[str, ...]
    nvidia_hook: Path | None = None
    """With CRI-O, a hook can do the work of NVIDIA's runtime."""
    default_handler: str
    cdi: bool | None
    """None if it depends on a version that is not known."""
    cdi_dirs: tuple[Path, ...]


def find_runtime(proc: Path, version: str) -> Runtime | None:
    """Where several run, as Docker's beside kubelet's, take the first that serves the CRI."""
    for name, settings in _running(proc):
        if name == "crio":
            if not version.startswith("containerd"):
                return _crio(settings)
        elif not version.startswith("cri-o") and (found := _containerd(settings, version)):
            return found
    return None


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(errors="replace"))
    except FileNotFoundError:
        return {}
    except tomllib.TOMLDecodeError as error:
        raise AgentError(f"{path} is not valid TOML ({error}); correct it") from None


def _running(proc: Path) -> Iterator[tuple[str, Path]]:
    for process in sorted(proc.glob("[0-9]*")):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_text(errors="replace")
            name = Path(command.partition("\0")[0].strip()).name
            if name in DEFAULT_SETTINGS and not _is_in_container(process):
                named = re.search(r"\0(?:-c|--config)[=\0]([^\0]+)", command)
                yield name, Path(named[1] if named else _k3s(process) or DEFAULT_SETTINGS[name])


def _k3s(process: Path) -> str:
    """k3s blanks its containerd's arguments, but keeps program and settings under one root."""
    found = re.match(r"(.*)/data/[0-9a-f]+/bin/", os.path.realpath(process / "exe"))
    return f"{found[1]}/agent/etc/containerd/config.toml" if found else ""


def _is_in_container(process: Path) -> bool:
    return re.search(r"^NSpid:\s+\d+\s+\d", (process / "status").read_text(), re.M) is not None


def _containerd(settings: Path, version: str) -> Runtime | None:
    files = _with_imports(settings)
    whole = _merged(files.values())
    if whole.get("version", 1) >= 3:  # which only containerd 2 reads
        version = "containerd://2"
    major = re.match(r"containerd://v?(\d+)", version)
    if set(whole.get("disabled_plugins", ())) & set(_CRI_PLUGINS):
        return None
    sections = {file: section for file in files if (section := _cri_section(files[file]))}
    cri, replaced = _merged(sections.values()), None
    # In containerd 1, a file that has any of a plugin's settings replaces all of them.
    if sections and not (major and int(major[1]) >= 2):
        *earlier, settings = sections
        if cri != sections[settings]:
            cri, replaced = sections[settings], earlier[-1]
    handlers = cri.get("containerd", {})
    return Runtime(
        name="containerd",
        settings=settings,
        replaced=replaced,
        nvidia_handlers=_nvidia_handlers(handlers.get("runtimes", {})),
        default_handler=handlers.get("default_runtime_name", "runc"),
        cdi=cri.get("enable_cdi", int(major[1]) >= 2 if major else None),
        cdi_dirs=tuple(map(Path, cri.get("cdi_spec_dirs", DEFAULT_CDI_DIRS))),
    )


def _with_imports(settings: Path) -> dict[Path, Table]:
    """In the order in which containerd reads them. An imported file may import others."""
    files: dict[Path, Table] = {}
    pending = [settings]
    for file in pending:
        if file not in files:
            files[file] = read_toml(file)
            for pattern in files[file].get("imports", ()):
                found = glob.glob(os.path.normpath(file.parent / pattern))  # noqa: PTH207
                pending += map(Path, sorted(found))
    return files


def _cri_section(table: Table) -> Table:
    return _merged(table.get("plugins", {}).get(name, {}) for name in _CRI_PLUGINS)


def _crio(settings: Path) -> Runtime:
    files = [settings, *sorted(filter(Path.is_file, settings.parent.glob("crio.conf.d/*")))]
    table = _merged(map(read_toml, files)).get("crio", {}).get("runtime", {})
    hook_dirs = map(Path, table.get("hooks_dir", DEFAULT_HOOK_DIRS))
    return Runtime(
        name="crio",
        nvidia_hook=next((file for each in hook_dirs for file in each.glob("*nvidia*.json")), None),
        settings=settings,
        nvidia_handlers=_nvidia_handlers(table.get("runtimes", {})),
        default_handler=table.get("default_runtime", ""),
        cdi=True,
        cdi_dirs=tuple(map(Path, table.get("cdi_spec_dirs", DEFAULT_CDI_DIRS))),
    )


def _nvidia_handlers(handlers: Mapping[str, Table]) -> tuple[str, ...]:
    """A handler of any name may be pointed at NVIDIA's program."""
    return tuple(name for name, table in handlers.items() if "nvidia" in f"{name} {table}")


def _merged(tables: Iterable[Table]) -> Table:
    result: Table = {}
    for table in tables:
        for key, value in table.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = _merged([result[key], value]) if both else value
    return result
