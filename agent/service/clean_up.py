"""Takes off the Nodes what the controllers have put there."""

from collections.abc import Iterable

from agent.catalog import CONTROLLERS
from agent.cluster import identity
from agent.cluster.client import connect
from agent.cluster.errors import ForbiddenError
from agent.config import Config
from agent.manager.entries import CleanUp, ControllerEntry
from agent.status.control import NotRunningError, fetch_status

CleanUps = dict[ControllerEntry, CleanUp]

ALL_CLEAN_UPS: CleanUps = {entry: entry.clean_up for entry in CONTROLLERS if entry.clean_up}


def running_components(config: Config) -> set[str]:
    """The components of the running agent, which would publish again. Empty if none runs."""
    try:
        return {component.name for component in fetch_status(config.runtime_dir).parts}
    except NotRunningError:
        return set()


def safe_clean_ups(config: Config) -> CleanUps:
    """Those that are sure to remove nothing of another program's."""
    enabled = config.enabled_controllers()
    return {
        entry: clean_up
        for entry, clean_up in ALL_CLEAN_UPS.items()
        if entry in enabled or not clean_up.shared_names
    }


async def run_clean_ups(
    config: Config, entries: Iterable[ControllerEntry], *, force: bool = False
) -> list[str]:
    """Say what there was to remove. Raises `ApiError`, and is safe to repeat."""
    lines = []
    async with connect(config.kubeconfig) as client:
        node = await identity.node_name(config.node_name, client)
        for entry in entries:
            clean_up, settings = ALL_CLEAN_UPS[entry], config.settings_of(entry)
            try:
                lines += await clean_up.run(client, settings, node, force=force)
            except ForbiddenError:
                # The printed rights leave out what is off. Only one with an option was asked for.
                if entry in config.enabled_controllers() or clean_up.option:
                    raise
    return lines
