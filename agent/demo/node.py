"""A simulated node in one directory, with the real agent running on it."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import yaml

from agent.app import App
from agent.catalog import PLUGINS
from agent.config import load_config
from agent.demo.kubelet import Pod, SimulatedKubelet
from agent.devices.simulator import Simulator
from agent.settings.types import Paths


class SimulatedNode:
    app: App
    """The agent that was started last."""

    def __init__(self, root: Path, *, listen: str, runtime_dir: Path | None = None) -> None:
        self.config_file = root / "config.yaml"
        self.kubelet = SimulatedKubelet(root / "plugins", root / "pods.sock")
        self._root = root
        paths = Paths(
            sysfs=root / "sys",
            dev=root / "dev",
            proc=root / "proc",
            cdi_dir=root / "cdi",
            state_dir=root / "state",
            runtime_dir=runtime_dir or root / "run",
            device_plugin_dir=self.kubelet.directory,
        )
        self.simulators: dict[str, Simulator] = {
            entry.name: entry.simulator(paths) for entry in PLUGINS if entry.simulator
        }
        host = {"sysfs": paths.sysfs, "dev": paths.dev, "proc": paths.proc, "cdiDir": paths.cdi_dir}
        # A plugin that cannot simulate its hardware would find this machine's.
        plugins: dict[str, object] = {entry.name: {"enabled": False} for entry in PLUGINS}
        plugins |= {name: dict(each.settings) for name, each in self.simulators.items()}
        config = {
            "stateDir": str(paths.state_dir),
            "runtimeDir": str(paths.runtime_dir),
            "host": {key: str(path) for key, path in host.items()},
            "kubelet": {
                "devicePluginDir": str(self.kubelet.directory),
                "podResourcesSocket": str(root / "pods.sock"),
            },
            "http": {"listen": str(listen)},
            "log": {"level": "error", "format": "console"},
            "plugins": plugins,
        }
        self.config_file.write_text(yaml.safe_dump(config))

    def add_settings(self, name: str, settings: Mapping[str, object]) -> None:
        """Lay settings over the file, for the agent's next start."""
        drop_in = self._root / "config.d" / f"{name}.yaml"
        drop_in.parent.mkdir(exist_ok=True)
        drop_in.write_text(yaml.safe_dump(dict(settings)))

    @contextlib.asynccontextmanager
    async def agent(self) -> AsyncIterator[App]:
        """Run the agent from the moment it has looked at the hardware, as systemd would."""
        adapters = {name: each.adapter for name, each in self.simulators.items() if each.adapter}
        app = App(lambda: load_config(self.config_file), adapters=adapters, offline=True)
        self.app = app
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
        """Admit a pod, and start its container on the simulated hardware."""
        pod = await self.kubelet.admit(name, limits)
        envs = {key: value for edits in pod.answers.values() for key, value in edits.envs.items()}
        for simulator in self.simulators.values():
            simulator.start_container(pod.uid, envs)
        return pod
