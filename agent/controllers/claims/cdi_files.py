"""One CDI spec for each prepared claim, since only CDI names reach a container. Writing blocks.

Each result has a CDI device of its own, with the edits of its whole group. The API server refuses
the status of a pod in which two devices have the same first CDI name.
"""

import os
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
        if os.path.lexists(self._path(uid)):  # a read-only directory refuses even an absent name
            self._path(uid).unlink(missing_ok=True)

    def restore(self, claims: Collection[Prepared]) -> None:
        for claim in claims:
            self.write(claim)

    def uids(self) -> set[str]:
        """Of the claims that have a file."""
        files = self.directory.glob(f"{self.prefix}*.json")
        return {file.stem.removeprefix(self.prefix) for file in files}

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
