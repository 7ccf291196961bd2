"""Many pods on the benchmark's node: in a real API server, and in all that kubelet would keep."""

import base64
import json
from pathlib import Path
from typing import Any

import msgspec

from agent.devices.model import mark
from agent.plugins.vgpu.edits import Record
from agent.plugins.vgpu.partitioning import Partitioning
from benchmarks.kubelet import messages, serve
from benchmarks.rig import GPUS, Rig
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.pods import container, pod_manifest
from tests.support.hardware import GPU

SLICES_PER_GPU = 128
FILLER = {"example.com/filler": "x" * 6500}  # makes a pod 8 KB, the size of a real one


class Crowd:
    """Each pod holds one GPU slice."""

    slices = GPUS * SLICES_PER_GPU

    def __init__(self, node: Rig) -> None:
        self._node = node
        self._pods: list[dict[str, Any]] = []
        self._listing = b""
        (node.root / "api").mkdir()
        self._api = ControlPlane(node.root / "api")
        self._api.up()
        size = {"cpu": "96", "memory": "384Gi", "pods": "1000"}
        self._api.create(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": self._api.node_name},
                "status": {"capacity": size, "allocatable": size},
            }
        )
        self.config = {"kubeconfig": str(self._api.node_kubeconfig())}
        self._pod_resources = serve(
            node.root / "pods.sock", "v1.PodResourcesLister", "List", lambda _: self._listing
        )

    def resize(self, count: int) -> None:
        while len(self._pods) > count:
            name = self._pods.pop()["metadata"]["name"]
            self._api.request(
                "DELETE", f"/api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=0"
            )
        while len(self._pods) < count:
            self._pods.append(self._create(len(self._pods)))
        self._write_kubelet_state()

    def pod_lists(self) -> int:
        user = f"system:node:{self._api.node_name}"
        return len(self._api.requests(user, verbs=["list"], resource="pods"))

    def close(self) -> None:
        self._pod_resources.stop(0)
        self._api.down()

    def _create(self, index: int) -> dict[str, Any]:
        main = container("main", {GPU: 1})
        main["resources"]["requests"] = {"cpu": "100m", "memory": "128Mi"}
        manifest = pod_manifest(
            f"pod-{index}",
            metadata={"annotations": FILLER},
            containers=[main],
            nodeName=self._api.node_name,
        )
        pod = self._api.create(manifest)
        _write_cgroup(self._node.hardware.fpgas.sysfs / "fs/cgroup", pod["metadata"]["uid"])
        return pod

    def _write_kubelet_state(self) -> None:
        entries, listed = [], []
        for index, pod in enumerate(self._pods):
            uuid = self._node.hardware.gpus.uuids[index % GPUS]
            ids = [f"{uuid}::{index // GPUS}"]
            record = Record(f"{index:016x}", {uuid: Partitioning(SLICES_PER_GPU)})
            edits = messages().ContainerAllocateResponse(
                envs={"NVIDIA_VISIBLE_DEVICES": uuid},
                annotations={mark("vgpu", GPU): msgspec.json.encode(record).decode()},
            )
            entries.append(
                {
                    "PodUID": pod["metadata"]["uid"],
                    "ContainerName": "main",
                    "ResourceName": GPU,
                    "DeviceIDs": {"-1": ids},
                    "AllocResp": base64.b64encode(edits.SerializeToString()).decode(),
                }
            )
            held = {"name": "main", "devices": [{"resource_name": GPU, "device_ids": ids}]}
            listed.append({"name": f"pod-{index}", "namespace": "default", "containers": [held]})
        checkpoint = self._node.plugin_dir / "kubelet_internal_checkpoint"
        checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
        self._listing = (
            messages().ListPodResourcesResponse(pod_resources=listed).SerializeToString()
        )


def _write_cgroup(root: Path, uid: str) -> None:
    pod = root / f"kubepods/burstable/pod{uid}"
    pod.mkdir(parents=True)
    (root / "cgroup.controllers").write_text("cpu memory\n")
    (pod / "cpu.stat").write_text("usage_usec 1000\n")
    (pod / "memory.stat").write_text("active_anon 4096\ninactive_anon 0\nunevictable 0\n")
