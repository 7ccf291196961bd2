"""`device-agent uninstall`: remove the service and what it published, and keep the data."""

import argparse
import asyncio
import sys
from functools import partial

from agent.cluster.errors import NoCredentialsError
from agent.config import Config, load_config
from agent.core.errors import AgentError, ConfigError
from agent.service import unit
from agent.service.published import unpublish
from agent.service.removal import describe_holders, plan_uninstall
from agent.service.steps import carry_out
from agent.service.systemctl import require_root_and_systemd
from agent.telemetry.logs import configure_logging
from agent.telemetry.settings import LogSettings
from agent.telemetry.terminal import printable

say = partial(print, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show it all, and change nothing")
    parser.epilog = "Without --config, the file that the installed service has is read."


def run(arguments: argparse.Namespace) -> int:
    configure_logging(LogSettings(level="error"))
    if not arguments.dry_run:
        require_root_and_systemd("uninstall")
    steps = plan_uninstall()
    if not steps:
        say("unchanged")
        return 0
    config_file = unit.config_file_in_use(arguments.config)
    try:
        config = load_config(config_file)
    except ConfigError as error:
        print(error, file=sys.stderr)
        config = None

    if holders := describe_holders(config or Config()):
        say("These keep their devices while they run, but fail at the next reboot, and kubelet")
        say("may refuse to restart their containers, unless another plugin serves them:")
        say("\n".join(f"  {printable(holder)}" for holder in holders))
    carry_out(steps, say, dry_run=arguments.dry_run)
    if arguments.dry_run:
        say("would remove what the agent has published on the Node")
        return 0
    say(f"kept {config_file}, {(config or Config()).state_dir} and the program itself")
    _unpublish(config)
    return 0


def _unpublish(config: Config | None) -> None:
    unfinished = "the service is gone, but the Node still has what the agent published"
    if config is None:
        raise AgentError(f"{unfinished}; correct the file, then run `device-agent unpublish`")
    settings = config.controllers.node_resource
    if settings.enabled and settings.scope == "cluster":
        say("left the node resources to the other hosts; after the last, run `unpublish`")
    resources = settings.enabled and settings.scope == "node"
    try:
        asyncio.run(unpublish(config, say, report=True, resources=resources))
    except NoCredentialsError:
        say("left the Node alone, as this host has no credentials")
    except AgentError as error:
        raise AgentError(f"{unfinished} ({error}); run `device-agent unpublish` later") from error
