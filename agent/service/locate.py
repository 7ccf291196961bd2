"""Finds the running agent, also when its configuration file has gone bad since it started."""

import contextlib
import os
from pathlib import Path

import yaml

from agent.config import Config, config_from, load_config
from agent.errors import ConfigError
from agent.settings.document import read_document
from agent.settings.drop_ins import find_drop_ins
from agent.status.control import SOCKET_NAME, Request, ask


def find_runtime_dir(config_file: Path) -> tuple[Path, str]:
    """Return the directory of the control socket, and a warning if the file is bad.

    A bad file and no agent is a `ConfigError`: the one is the likely cause of the other.
    """
    try:
        return load_config(config_file).runtime_dir, ""
    except ConfigError:
        directory = _last_runtime_dir(config_file)
        if _is_absent(config_file) or _is_absent(directory / SOCKET_NAME):
            raise
    return directory, (
        f"{config_file} cannot be used (`device-agent config` says why); "
        f"asking the agent in {directory}"
    )


def running_config(runtime_dir: Path) -> Config:
    """Ask the agent for the settings in force. Raises `AgentError`."""
    return config_from(ask(runtime_dir, Request("config")).config, "the running agent")


def _last_runtime_dir(config_file: Path) -> Path:
    if os.access(config_file, os.W_OK):  # nobody else may read the copy
        import asyncio  # `status` is quick without these

        from agent.service.last_good import LastGoodConfig

        if last_good := asyncio.run(LastGoodConfig(config_file).load()):
            return last_good.runtime_dir
    return path_as_written(config_file, "runtimeDir") or Config().runtime_dir


def path_as_written(config_file: Path, name: str) -> Path | None:
    """The value of a key at the top of a configuration that has a mistake somewhere else."""
    files = [config_file]
    with contextlib.suppress(ConfigError):
        files += find_drop_ins(config_file)[0]
    for file in reversed(files):
        with contextlib.suppress(ConfigError, OSError):
            root = read_document(file)
            for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
                if key.value == name and str(value.value).startswith("/"):
                    return Path(value.value)
    return None


def _is_absent(path: Path) -> bool:
    try:
        return not path.exists()
    except OSError:
        return False  # only root may look, and asking the agent will say so
