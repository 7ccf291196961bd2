"""A simulated node in one directory, with the real agent running on it."""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import yaml

from agent.app import App
from agent.config import load_config
from agent.demo.kubelet import Pod, SimulatedKubelet
from agent.host.files import write_atomically
from agent.plugins.fpga.simulator import ARRIA10, NLB0, FpgaTree
from agent.plugins.lvm.simulator import SimulatedLvm
from agent.plugins.vgpu.simulator import SimulatedNvml

GIB = 2**30
GPU, DISK = "nvidia.com/gpu", "carina.storage.io/ssd"


class SimulatedNode:
    def __init__(self, root: Path, *, listen: str, runtime_dir: Path | None = None) -> None:
        self.config_file = root / "config.yaml"
        self.kubelet = SimulatedKubelet(root / "plugins", root / "pods.sock")
        self.nvml = SimulatedNvml(2)
        self.lvm = SimulatedLvm("ssd", 100 * GIB)
        self._root = root
        self._proc = root / "proc"
        self._pids = itertools.count(1000)
        fpgas = FpgaTree(root)
        fpgas.add_card(ARRIA10, NLB0)
        host = {"sysfs": fpgas.sysfs, "dev": fpgas.dev, "proc": self._proc, "cdiDir": root / "cdi"}
        config = {
            "stateDir": str(root / "state"),
            "runtimeDir": str(runtime_dir or root / "run"),
            "host": {key: str(path) for key, path in host.items()},
            "kubelet": {
                "devicePluginDir": str(self.kubelet.directory),
                "podResourcesSocket": str(root / "pods.sock"),
            },
            "http": {"listen": str(listen)},
            "log": {"level": "error", "format": "console"},
            "plugins": {
                "vgpu": {"splitCount": 4, "health": {"quietPeriod": "2s", "probeInterval": "0.5s"}},
                "lvm": {"pools": [{"volumeGroup": "ssd"}]},
            },
        }
        self.config_file.write_text(yaml.safe_dump(config))

    @contextlib.asynccontextmanager
    async def agent(self) -> AsyncIterator[App]:
        """Run the agent from the moment it has looked at the hardware, as systemd would."""
        app = App(lambda: load_config(self.config_file), nvml=self.nvml, lvm=self.lvm, offline=True)
        running = asyncio.create_task(app.run())
        ready = asyncio.create_task(app.ready.wait())
        try:
            await asyncio.wait([running, ready], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
            yield app
        finally:
            ready.cancel()
            running.cancel()
            await asyncio.wait([running, ready])

    def empty_runtime_directories(self) -> None:
        for name in ("run", "cdi"):
            shutil.rmtree(self._root / name, ignore_errors=True)

    async def run_pod(self, name: str, limits: Mapping[str, int]) -> Pod:
        """Admit a pod, and start a process of it on each GPU that it was given."""
        pod = await self.kubelet.admit(name, limits)
        for uuid in gpus_of(pod):
            pid = next(self._pids)
            cgroup = f"0::/kubepods/pod{pod.uid}/{pid:064x}\n"
            write_atomically(self._proc / str(pid) / "cgroup", cgroup.encode())
            self.nvml.processes[uuid] = self.nvml.processes.get(uuid, {}) | {pid: 3 * GIB}
        return pod


def gpus_of(pod: Pod) -> list[str]:
    return pod.answers[GPU].envs["NVIDIA_VISIBLE_DEVICES"].split(",") if GPU in pod.answers else []
