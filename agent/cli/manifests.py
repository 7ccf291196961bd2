"""`device-agent manifests`: print what the cluster needs for this configuration."""

import argparse
import sys

import yaml

from agent.cluster.kinds import Json
from agent.cluster.runtime.manifests import Requirements, render, render_webhooks
from agent.config import Config, load_config
from agent.controllers import node_annotations
from agent.controllers.allocations import manifests as allocations
from agent.controllers.fpga_webhook import manifests as fpga_webhook
from agent.controllers.node_report import manifests as node_report
from agent.controllers.node_resource import manifests as node_resource
from agent.controllers.operator import manifests as operator
from agent.errors import AgentError
from agent.webhooks.settings import WebhookServerSettings


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    requirements = collect_requirements(config)
    objects = render(requirements) + _webhook_configurations(
        requirements, config.controllers.webhook_server
    )
    yaml.dump_all(objects, sys.stdout, Dumper=_Dumper, sort_keys=False, explicit_start=True)
    return 0


def collect_requirements(config: Config) -> Requirements:
    """What the controllers that this configuration enables need from the cluster."""
    requirements = allocations.requirements() + node_annotations.requirements()
    requirements += node_report.requirements(config.controllers.node_report)
    if config.controllers.node_resource.enabled:
        requirements += node_resource.requirements(config.controllers.node_resource)
    if config.controllers.operator.enabled:
        requirements += operator.requirements(config.controllers.operator)
    if config.controllers.fpga_webhook.enabled:
        requirements += fpga_webhook.requirements(config.controllers.fpga_webhook)
    return requirements


def _webhook_configurations(
    requirements: Requirements, server: WebhookServerSettings
) -> list[Json]:
    if not requirements.webhooks:
        return []
    if server.url is None:
        print(
            "device-agent: the webhooks are left out: set controllers.webhookServer.url to say "
            "how the API server reaches this agent",
            file=sys.stderr,
        )
        return []
    try:
        authority = server.ca_file.read_bytes() if server.ca_file else b""
    except OSError as error:
        raise AgentError(
            f"cannot read {server.ca_file}: {error.strerror}; `device-agent certificates` makes it"
        ) from error
    if b"PRIVATE KEY" in authority or (server.ca_file and b"BEGIN CERTIFICATE" not in authority):
        raise AgentError(
            f"{server.ca_file} must hold PEM certificates and no key, as it goes to the cluster; "
            "correct controllers.webhookServer.caFile"
        )
    return render_webhooks(requirements.webhooks, server.url, authority)


class _Dumper(yaml.SafeDumper):
    """Writes a repeated schema out again: anchors are hard to review."""

    def ignore_aliases(self, data: object) -> bool:
        return True
