"""Kubelet's checkpoint, written by hand for an agent that has no kubelet."""

import base64
import json
from pathlib import Path

from agent.kubelet.api import v1beta1
from agent.kubelet.checkpoint import FILE_NAME


def write_checkpoint(agent, holders, resource="nvidia.com/gpu", annotations=None):
    """``holders`` has the IDs of each pod's one container, by the pod's UID."""
    edits = bytes(v1beta1.ContainerAllocateResponse(annotations=annotations or {}))
    entries = [
        {
            "PodUID": uid,
            "ContainerName": "main",
            "ResourceName": resource,
            "DeviceIDs": {"-1": ids},
            "AllocResp": base64.b64encode(edits).decode(),
        }
        for uid, ids in holders.items()
    ]
    path = Path(agent.config["kubelet"]["devicePluginDir"], FILE_NAME)
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".new").write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    path.with_suffix(".new").replace(path)
    return path
