"""How a plugin stands in for its hardware in `device-agent demo`."""

from collections.abc import Mapping
from typing import Any

from agent.settings.types import Paths


class Simulator:
    """Builds its hardware under `paths`, which all lie in one temporary directory."""

    settings: Mapping[str, Any] = {}
    """The plugin's section of the configuration file."""
    adapter: object = None
    """If set, the plugin gets it as its last argument, in place of the real driver or tool."""

    def __init__(self, paths: Paths) -> None:
        self.paths = paths

    def start_container(self, pod_uid: str, envs: Mapping[str, str]) -> None:
        """Let a container that was given these variables use its devices."""
