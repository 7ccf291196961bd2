"""The loops around `offers`: from each plugin to its inventory, and from those to the offers."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import structlog

from agent.core.bus import Topic, Wakeup, subscribe
from agent.core.devices import Holding, Inventory
from agent.core.offers import Offer, derive_offers, owns
from agent.core.plugin import Plugin
from agent.core.sightings import Sightings
from agent.core.topics import Bus

log = structlog.get_logger()

# How long a plugin may hold up READY=1, and with that kubelet.
FIRST_INVENTORY_SECONDS = 3.0
# Of the 0.6 s that a starting kubelet leaves us, if it did not wait for READY=1.
HURRY_SECONDS = 0.2
AFTERWARDS_SECONDS = 0.02


class Roster:
    """The plugin that answers under each name: the last one that published."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Plugin, bool]] = {}
        self._order: dict[str, None] = {}

    def __getitem__(self, name: str) -> Plugin:
        return self._entries[name][0]

    def __iter__(self) -> Iterator[Plugin]:
        """In the order of `expect`, whichever plugin was the quickest."""
        return (self[name] for name in self._order if name in self._entries)

    def expect(self, name: str) -> None:
        self._order[name] = None

    def is_enabled(self, name: str) -> bool:
        return self._entries[name][1]

    def enter(self, plugin: Plugin, *, enabled: bool) -> None:
        self._entries[plugin.name] = (plugin, enabled)


class PluginRunner:
    """Runs one plugin, and sees to it that the bus soon has an inventory under its name."""

    def __init__(
        self,
        build: Callable[..., Plugin],
        arguments: tuple[object, ...],
        enabled: bool,
        roster: Roster,
        bus: Bus,
    ) -> None:
        self._plugin = build(*arguments)
        self.published = asyncio.Event()
        """Set once this plugin answers, and no longer the one that it replaces."""
        self._enabled = enabled
        self._roster = roster
        self._bus = bus
        roster.expect(self._plugin.name)

    async def run(self) -> None:
        if not self._enabled:
            self._publish(Inventory(notes=("switched off in the configuration",)))
            await asyncio.Event().wait()
        impatience = asyncio.create_task(self._stand_in_when_late())
        try:
            await self._plugin.run(self._publish)
        except Exception:
            self._stand_in("failed before its first look at the hardware")
            raise
        finally:
            impatience.cancel()

    def _publish(self, inventory: Inventory) -> None:
        name = self._plugin.name
        self._roster.enter(self._plugin, enabled=self._enabled)
        self._bus.inventories.publish({**self._bus.inventories.value, name: inventory})
        self.published.set()

    async def _stand_in_when_late(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_INVENTORY_SECONDS):
                known = self._bus.kubelet.value
                async for kubelet in self._bus.kubelet:
                    if kubelet not in (None, known):
                        break
                await asyncio.sleep(HURRY_SECONDS)
        self._stand_in("still looking for its hardware")

    def _stand_in(self, why: str) -> None:
        """Get the held IDs listed, so that a slow or broken plugin costs no pod."""
        if self._plugin.name not in self._bus.inventories.value:
            self._publish(Inventory(notes=(why,), pending=True))


class Offering:
    def __init__(self, runtime_dir: Path, grace: float, roster: Roster, bus: Bus) -> None:
        self._sightings = Sightings(runtime_dir, grace)
        self._roster = roster
        self._bus = bus
        self._covered: Topic[frozenset[str]] = Topic(frozenset())
        self._derived: dict[str, tuple[object, dict[str, Offer]]] = {}

    async def covers(self, runners: Collection[PluginRunner]) -> None:
        """Wait until these plugins answer, and the offers on the bus include theirs."""
        for runner in runners:
            await runner.published.wait()
        async for covered in self._covered:
            if covered.issuperset(self._bus.inventories.value):
                return

    async def run(self) -> None:
        bus, loop = self._bus, asyncio.get_running_loop()
        await self._sightings.load()
        changed, unsaved = subscribe(bus.inventories, bus.holdings, bus.cordons), Wakeup()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._save_sightings(unsaved))
            while True:
                await changed.wait(self._sightings.next_expiry())
                before = bus.offers.value
                offers: dict[str, Offer] = {}
                for plugin in self._roster:
                    offers |= self._offers_of(plugin)
                bus.offers.publish(offers)
                self._covered.publish(frozenset(bus.inventories.value))
                # Kubelet hears of a change before the log and the disk do.
                loop.call_later(AFTERWARDS_SECONDS, _log_changes, before, offers)
                loop.call_later(AFTERWARDS_SECONDS, unsaved.set)

    async def _save_sightings(self, unsaved: Wakeup) -> None:
        while await unsaved.wait():
            for inventory in self._bus.inventories.value.values():
                self._sightings.note(name for device in inventory.devices for name in device.names)
            await self._sightings.save()

    def _offers_of(self, plugin: Plugin) -> dict[str, Offer]:
        """Derive them anew only if what they come from has changed."""
        bus = self._bus
        inventory = bus.inventories.value[plugin.name]
        graces = self._sightings.open_graces()
        sources = (plugin, inventory, bus.holdings.value, bus.cordons.value, graces)
        if self._derived.get(plugin.name, (None,))[0] != sources:
            self._derived[plugin.name] = sources, self._derive(plugin, inventory)
        return self._derived[plugin.name][1]

    def _derive(self, plugin: Plugin, inventory: Inventory) -> dict[str, Offer]:
        """A plugin that fails here keeps its last offers, and spoils no other's."""
        before = {r: o for r, o in self._bus.offers.value.items() if o.plugin == plugin.name}

        def serves(resource: str) -> bool:
            return self._roster.is_enabled(plugin.name) and plugin.serves(resource)

        # Once a resource is switched off, its later holders are some other plugin's business.
        standings = (standing for offer in before.values() for standing in offer.standings)
        listed = {(h.pod_uid, h.resource) for standing in standings for h in standing.holdings}

        def is_its(holding: Holding) -> bool:
            known = (holding.pod_uid, holding.resource) in listed
            return known or serves(holding.resource) or owns(plugin, holding)

        awaited = partial(self._sightings.is_awaited, looked=not inventory.pending)
        holdings = filter(is_its, self._bus.holdings.value)
        cordons = self._bus.cordons.value.names
        try:
            return derive_offers(
                plugin, inventory, holdings, cordons, serves=serves, awaited=awaited
            )
        except Exception:
            log.exception("offers not updated", plugin=plugin.name)
            return before


def _log_changes(old: Mapping[str, Offer], new: Mapping[str, Offer]) -> None:
    """Log each device whose standing has changed."""
    before = {s.device.name: (s.health, s.cordoned) for o in old.values() for s in o.standings}
    for offer in new.values():
        for standing in offer.standings:
            if before.get(standing.device.name) != (standing.health, standing.cordoned):
                say = log.info if standing.device.healthy else log.warning
                fields = {"reason": standing.reason} if standing.reason else {}
                event = f"device {standing.health.name.lower()}"
                say(event, resource=offer.resource, device=standing.device.name, **fields)
