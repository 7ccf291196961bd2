"""The stored cordons. `cordon` and `uncordon` edit them here, and the bus gets the result."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

import structlog

from agent.devices.model import Inventory
from agent.devices.topics import Bus, Cordons
from agent.errors import AgentError
from agent.host.store import Store

log = structlog.get_logger()


class CordonBook:
    def __init__(self, state_dir: Path, bus: Bus) -> None:
        self.loaded = asyncio.Event()
        self._store = Store(state_dir / "cordons.json", Cordons)
        self._bus = bus
        self._editing = asyncio.Lock()

    async def run(self) -> None:
        try:
            self._bus.cordons.publish(await self._store.load() or self._bus.cordons.value)
        finally:
            self.loaded.set()
        await asyncio.Event().wait()

    async def cordon(self, word: str) -> str:
        """Return what to tell the operator, or raise `AgentError`."""
        async with self._editing:
            old, names = self._bus.cordons.value, self._resolve(word)
            if names <= old.names:
                return f"{word} already cordoned"
            await self._save(Cordons(old.names | names, old.uncordons))
        log.info("cordoned", names=sorted(names))
        return f"{word} cordoned"

    async def uncordon(self, word: str) -> str:
        async with self._editing:
            old = self._bus.cordons.value
            names = {word} if word in old.names else self._resolve(word)
            counts = {name: old.uncordons.get(name, 0) + 1 for name in names}
            await self._save(Cordons(old.names - names, {**old.uncordons, **counts}))
        log.info("uncordoned", names=sorted(names))
        for plugin, inventory in self._bus.inventories.value.items():
            if plugin in old.names - names and _lasting_names(word, inventory):
                return f"{word} uncordoned, but all of {plugin} is still cordoned"
            own = {name for device in inventory.devices for name in device.names} & old.names
            if plugin == word and own:
                return f"{word} uncordoned, but not {', '.join(sorted(own))}: name them too"
        return f"{word} uncordoned"

    def _resolve(self, word: str) -> set[str]:
        inventories = self._bus.inventories.value
        if word in inventories or word in self._bus.cordons.value.names:
            return {word}
        names = {name for found in inventories.values() for name in _lasting_names(word, found)}
        if not names:
            raise AgentError(f"no device or plugin is named {word!r}; {_choices(inventories)}")
        return names

    async def _save(self, cordons: Cordons) -> None:
        await self._store.save(cordons)
        self._bus.cordons.publish(cordons)


def _lasting_names(word: str, inventory: Inventory) -> set[str]:
    return {d.lasting_name or d.name for d in inventory.devices if word in d.names}


def _choices(inventories: Mapping[str, Inventory]) -> str:
    devices = [device.name for inventory in inventories.values() for device in inventory.devices]
    return "use one of " + ", ".join([*inventories, *devices])
