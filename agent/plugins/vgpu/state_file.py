"""Stores the GPUs and their faults, so that they outlast a restart of the agent but no reboot."""

from agent.host.boot import read_boot_id
from agent.host.store import Store, StoreError
from agent.notice import Notice
from agent.plugins.vgpu.state import GpuState, Memory
from agent.settings.types import Paths


class StateFile:
    def __init__(self, paths: Paths, gpu_state: GpuState) -> None:
        self._proc = paths.proc
        self._gpu_state = gpu_state
        self._store = Store(paths.runtime_dir / "vgpu.json", Memory)
        self._saved = Memory()
        self._unsaved = Notice("gpu faults would not outlast a restart", field="error")

    async def restore(self) -> None:
        """Add to the GPU state what was stored since this boot."""
        saved, boot_id = await self._store.load(), read_boot_id(self._proc)
        self._saved = saved if saved and saved.boot_id == boot_id else Memory(boot_id)
        self._gpu_state.recall(self._saved)

    async def save(self) -> None:
        """Store the GPU state if it has changed. After a failure, the next call tries again."""
        memory = self._gpu_state.memory(self._saved.boot_id)
        if memory == self._saved:
            return
        try:
            await self._store.save(memory)
        except StoreError as error:
            self._unsaved.set(str(error))
        else:
            self._saved = memory
            self._unsaved.clear()
