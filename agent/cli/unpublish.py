"""`device-agent unpublish`: take off the Nodes what a stopped controller has left there."""

import argparse
import asyncio

from agent.config import load_config
from agent.errors import AgentError
from agent.service.published import running_components, unpublish
from agent.telemetry.logs import configure_logging
from agent.telemetry.settings import LogSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--node-resources",
        action="store_true",
        help="remove only what controllers.nodeResource publishes, even if it is now switched off",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="also remove node resources that pods request; kubelet fails those at its next start",
    )
    parser.epilog = "With controllers.nodeResource.scope `cluster`, every Node is cleared."


def run(arguments: argparse.Namespace) -> int:
    configure_logging(LogSettings(level="error"))
    config = load_config(arguments.config)
    report = not arguments.node_resources
    # Unless we are sure that they are ours, resources of these names may be koord-manager's.
    resources = arguments.node_resources or config.controllers.node_resource.enabled
    running = running_components(config)
    if (report and "node_report" in running) or (resources and "node_resource" in running):
        raise AgentError(
            "the running agent would publish it all again; first switch the controller off and "
            "reload, or run `systemctl stop device-agent`"
        )
    said = asyncio.run(unpublish(config, report=report, resources=resources, force=arguments.force))
    print("\n".join(said) or "unchanged")
    return 0
