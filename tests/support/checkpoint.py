"""Kubelet's checkpoint, written by hand for an agent that has no kubelet."""

import json
from pathlib import Path

from agent.kubelet.checkpoint import FILE_NAME


def write_checkpoint(directory, holders, resource="nvidia.com/gpu"):
    """``holders`` has the IDs of each pod's one container, by the pod's UID."""
    entries = [
        {
            "PodUID": uid,
            "ContainerName": "main",
            "ResourceName": resource,
            "DeviceIDs": {"-1": ids},
        }
        for uid, ids in holders.items()
    ]
    path = Path(directory, FILE_NAME)
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".new").write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    path.with_suffix(".new").replace(path)
