"""The checks that the catalog's plugins bring."""

from typing import Any

from agent.catalog import PLUGINS
from agent.config import Config
from agent.devices.checks import PluginChecks, Seen


def checks_of_plugins(config: Config) -> list[PluginChecks[Any]]:
    return [entry.checks(entry.name, config.settings_of(entry), config.paths) for entry in PLUGINS]


async def look_at_hardware(checks: PluginChecks[Any]) -> Seen:
    if not checks.settings.enabled:
        return Seen([checks.check.ok("switched off")])
    return await checks.hardware()
