"""Puts a preview together from the file, the running agent and a rehearsal."""

import asyncio
import sys
from pathlib import Path

import msgspec

from agent.config import load_config
from agent.preview.changes import Preview, resource_changes, setting_changes
from agent.preview.rehearsal import rehearse
from agent.service.environment import agents_environment, run_in
from agent.service.locate import running_config
from agent.status.control import fetch_status
from agent.telemetry.logs import configure_logging
from agent.telemetry.settings import LogSettings


def preview(config_file: Path) -> Preview:
    """Raises `AgentError` if no agent runs."""
    if environment := agents_environment(config_file):
        return msgspec.json.decode(run_in(environment, __name__, config_file), type=Preview)
    return _preview_here(config_file)


def _preview_here(config_file: Path) -> Preview:
    config = load_config(config_file)
    running = running_config(config.runtime_dir)
    if not (settings := setting_changes(running, config)):
        return Preview()
    configure_logging(LogSettings(level="error"))
    status = fetch_status(config.runtime_dir)
    after = asyncio.run(rehearse(config, running, status))
    return Preview(settings, resource_changes(status.resources, after))


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_preview_here(Path(sys.argv[1]))))
