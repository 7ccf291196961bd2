"""One CDI spec for each prepared claim, since only CDI names reach a container. Writing blocks.

Each result has a CDI device of its own, with the edits of its whole group. The API server refuses
the status of a pod in which two devices have the same first CDI name.
"""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from agent.controllers.claims.model import Prepared, Result
from agent.devices.claims import PreparedDevice
from agent.devices.model import ContainerEdits
from agent.host.files import write_atomically


class CdiFiles:
    def __init__(self, directory: Path, driver: str) -> None:
        self.directory = directory
        self.prefix = f"device-agent-{driver}-claim-"
        self._kind = f"k8s.device-agent.{driver}/claim"

    def devices(self, claim: Prepared) -> list[PreparedDevice]:
        return [
            PreparedDevice(
                request=result.request,
                pool=result.pool,
                name=result.grant.device,
                share_id=result.share_id,
                cdi_names=(f"{self._kind}={name}", *edits.cdi_devices),
            )
            for name, result, edits in _entries(claim)
        ]

    def write(self, claim: Prepared) -> None:
        devices = [{"name": name, "containerEdits": _cdi(e)} for name, _, e in _entries(claim)]
        spec = {"cdiVersion": "0.5.0", "kind": self._kind, "devices": devices}
        write_atomically(self._path(claim.ref.uid), msgspec.json.encode(spec))

    def remove(self, uid: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._path(uid).unlink()

    def restore(self, claims: Collection[Prepared], *, sweep: bool) -> None:
        """Write the file of each claim. With `sweep`, remove those of any other."""
        for claim in claims:
            self.write(claim)
        wanted = {self._path(claim.ref.uid) for claim in claims}
        for path in set(self.directory.glob(f"{self.prefix}*.json")) - wanted if sweep else ():
            path.unlink(missing_ok=True)

    def _path(self, uid: str) -> Path:
        return self.directory / f"{self.prefix}{uid}.json"


def _entries(claim: Prepared) -> Iterator[tuple[str, Result, ContainerEdits]]:
    pairs = (
        (result, group.preparation.edits)
        for group in claim.groups
        for result in group.results
        if group.preparation
    )
    for number, (result, edits) in enumerate(pairs):
        yield f"{claim.ref.uid}-{number}", result, edits


def _cdi(edits: ContainerEdits) -> dict[str, Any]:
    return {
        "env": [f"{name}={value}" for name, value in sorted(edits.envs.items())],
        "mounts": [
            {
                "containerPath": mount.container_path,
                "hostPath": mount.host_path,
                "options": ["rbind", "rprivate", "ro" if mount.read_only else "rw"],
            }
            for mount in edits.mounts
        ],
        "deviceNodes": [
            {
                "path": each.container_path,
                "hostPath": each.host_path,
                "permissions": each.permissions,
            }
            for each in edits.device_nodes
        ],
    }
