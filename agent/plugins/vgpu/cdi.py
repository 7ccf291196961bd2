"""Reads the CDI specs for NVIDIA's GPUs, to say why a container would not start. Blocks."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import msgspec
import yaml

STATIC_CDI_DIR = Path("/etc/cdi")


class _File(msgspec.Struct, rename="camel"):
    path: str = ""
    host_path: str = ""


class _Edits(msgspec.Struct, rename="camel"):
    device_nodes: list[_File] = []
    mounts: list[_File] = []
    hooks: list[_File] = []


class _Spec(msgspec.Struct, rename="camel"):
    """A whole spec, or one of its devices."""

    container_edits: _Edits = msgspec.field(default_factory=_Edits)
    devices: list["_Spec"] = []


def read_specs(cdi_dir: Path, kind: str) -> dict[Path, str]:
    specs = {}
    for directory in (cdi_dir, STATIC_CDI_DIR):
        for spec in (*directory.glob("*.yaml"), *directory.glob("*.json")):
            with contextlib.suppress(OSError):
                text = spec.read_text(errors="replace")
                # NVIDIA's plugin writes a kind of its own, which ends in the same words.
                if kind in text.replace(f".{kind}", ""):
                    specs[spec] = text
    return specs


def stale_specs(specs: dict[Path, str]) -> Iterator[str]:
    """Name each spec that names a missing file, as every spec does after a driver upgrade."""
    for spec, text in specs.items():
        if missing := [name for name in _files_named(text) if not Path(name).exists()]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            yield (
                f"the CDI spec {spec} names the missing file {missing[0]}{more}, so containers "
                "cannot start; generate it anew with `nvidia-ctk cdi generate`"
            )


@functools.lru_cache(maxsize=8)
def _files_named(text: str) -> list[str]:
    try:
        spec = msgspec.convert(yaml.load(text, yaml.CSafeLoader), _Spec)
    except (yaml.YAMLError, msgspec.ValidationError):
        return []
    edits = [each.container_edits for each in (spec, *spec.devices)]
    files = (file for each in edits for file in (*each.device_nodes, *each.mounts, *each.hooks))
    return list(dict.fromkeys(file.host_path or file.path for file in files))
