"""The one container image: the machine's static busybox, since tests reach no registry."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from tests.support.needs import find_program

IMAGE = "example.test/busybox:1"
# As process 1, a bare sleep would ignore SIGTERM.
IDLE = ["sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"]


def write_image(path):
    """Write an archive that ``ctr images import`` reads."""
    layer = _busybox_layer()
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Env": ["PATH=/bin"], "Cmd": IDLE},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add(archive, "manifest.json", json.dumps(manifest).encode())
        _add(archive, "config.json", json.dumps(config).encode())
        _add(archive, "layer.tar", layer)


def _busybox_layer():
    busybox = Path(find_program("busybox"))
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        _add(archive, "bin", type=tarfile.DIRTYPE)
        _add(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(archive, "bin/busybox", busybox.read_bytes())
        for applet in sorted(applets):
            _add(archive, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return layer.getvalue()


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    for attribute, value in {"size": len(content), "mode": 0o755, **attributes}.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(content))
