"""Any checkpoint gives allocations or a CheckpointError, and any stored edits give plain text."""

import base64
import contextlib
import json
from pathlib import Path

import atheris
import structlog

with atheris.instrument_imports(include=["agent", "betterproto"]):
    from agent.kubelet.checkpoint import Checkpoint, CheckpointError

from agent.kubelet.api import v1beta1 as api
from tests.fuzz.harness import fuzz


def with_edits(edits):
    entry = {"PodUID": "u", "ContainerName": "c", "ResourceName": "a.b/c"}
    entry |= {"DeviceIDs": {"0": ["x"]}, "AllocResp": base64.b64encode(edits).decode()}
    return json.dumps({"Data": {"PodDeviceEntries": [entry]}}).encode()


def check(content):
    with contextlib.suppress(CheckpointError):
        Checkpoint(Path()).parse(content)
    (held,) = Checkpoint(Path()).parse(with_edits(content))
    assert held.ids == ("x",)
    assert all(isinstance(text, str) for pair in held.answer.envs.items() for text in pair)
    assert all(isinstance(mount.host_path, str) for mount in held.answer.mounts)


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory(), processors=[])
    edits = bytes(api.ContainerAllocateResponse({"A": "1"}, [api.Mount("/c", "/h", True)]))
    fuzz(check, [edits, with_edits(edits)])
