"""`device-agent manifests`: print what the cluster needs for this configuration."""

import argparse
import sys

import yaml

from agent.cluster.kinds import Json
from agent.cluster.runtime.manifests import Requirements, render, render_webhooks
from agent.config import Config, load_config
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
    requirements = Requirements()
    for entry in config.enabled_controllers():
        if entry.requirements and (config.enabled_plugins() or not entry.for_devices):
            settings = [config.settings_of(entry)] if entry.settings else []
            requirements += entry.requirements(*settings)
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
            f"run `device-agent certificates` first: the webhooks need the CA that it makes, "
            f"and {server.ca_file} cannot be read ({error.strerror})"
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
