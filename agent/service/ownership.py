"""Tells our allocations from other plugins' in kubelet's checkpoint, while no agent runs."""

from agent.catalog import PLUGINS
from agent.config import Config
from agent.devices.model import Allocation, mark


def is_ours(allocation: Allocation, config: Config) -> bool:
    return any(
        config.settings_of(entry).names_resource(allocation.resource)
        or mark(entry.name, allocation.resource) in allocation.answer.annotations
        for entry in PLUGINS
    )
