"""The agent itself: what a running one complains of, and what would stop a new one."""

import errno
import socket
from collections.abc import Iterator, Sequence

from agent import __version__
from agent.config import Config
from agent.devices.model import Device
from agent.errors import AgentError
from agent.host.files import unwritable
from agent.manager.findings import Check, Finding
from agent.preview.changes import setting_changes
from agent.service.locate import running_config
from agent.settings.types import Address
from agent.status.control import NotRunningError, fetch_status
from agent.status.model import ResourceStatus, Status

agent = Check("agent")


def ask_agent(config: Config) -> tuple[Status | None, list[Finding]]:
    try:
        status = fetch_status(config.runtime_dir)
    except NotRunningError:
        # Not a warning: a host is examined before its first start too. Where the service is
        # installed and should run, the check of the service says so.
        return None, [agent.ok("not running, so only the host is checked")]
    except AgentError as error:
        return None, [agent.problem(str(error))]
    if status.version != __version__:
        text = f"release {status.version} is running, but this command is {__version__}"
        return status, [agent.warning(text, "run `device-agent install` to finish the upgrade")]
    running = agent.ok(f"release {status.version} is running, as process {status.pid}")
    return status, [running, *([] if status.config_error else _unloaded_edits(config))]


def _unloaded_edits(config: Config) -> Iterator[Finding]:
    try:
        changes = setting_changes(running_config(config.runtime_dir), config)
    except AgentError:
        return  # it has just stopped, or is too old to say
    if changes:
        yield agent.warning(
            f"the file differs from what the agent runs on, first in {changes[0].key}",
            "see `device-agent config --diff`, and run `systemctl reload device-agent`",
        )


def listed_devices(status: Status | None) -> list[Device]:
    """A running agent also lists devices that are gone or hidden, while pods hold them."""
    resources = status.resources if status else ()
    return [Device(name=d.name, resource=each.name) for each in resources for d in each.devices]


def check_host(config: Config, *, running: bool) -> Iterator[Finding]:
    for key, directory in (("stateDir", config.state_dir), ("runtimeDir", config.runtime_dir)):
        if obstacle := unwritable(directory):
            yield agent.problem(f"{key} {directory} {obstacle}; mend that, or set another {key}")
    if running:
        return  # the ports are then its own, and it says if it could not have them
    addresses = {"http.listen": config.http.listen}
    if (server := config.running_webhook_server()) and server.cert_file:
        addresses["controllers.webhookServer.listen"] = server.listen
    for key, address in addresses.items():
        yield from _port(key, address)


def _port(key: str, address: Address) -> Iterator[Finding]:
    family = socket.AF_INET6 if ":" in (address.host or "") else socket.AF_INET
    try:
        socket.create_server((address.host or "", address.port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = f"see who has it with `ss -ltnp sport = :{address.port}`, or change {key}"
            yield agent.problem(f"port {address.port} is already in use", remedy)
        else:
            yield agent.problem(f"cannot listen on {address}: {error.strerror}", f"correct {key}")


def check_status(status: Status, known: Sequence[Finding]) -> list[Finding]:
    """What only the running agent knows. What the look at the host has found is not said twice."""
    said = [finding.message for finding in known if finding.level != "ok"]
    findings = dict.fromkeys(_complaints(status))
    return [new for new in findings if not any(old in new.message for old in said)]


def _complaints(status: Status) -> Iterator[Finding]:
    if status.config_error:
        yield agent.problem(
            "the last reload was refused, so it runs on an older configuration",
            "the file is valid now: run `systemctl reload device-agent`",
        )
    for resource in status.resources:
        yield from _about_resource(resource)
    for component in status.parts:
        if not component.up:
            yield agent.problem(f"{component.name} is down: {component.error}")
        for warning in component.report.warnings if component.report else ():
            yield agent.warning(f"{component.name}: {warning}")
    for name in status.cordons:
        yield agent.warning(f"{name} is cordoned; when it is fit: `device-agent uncordon {name}`")


def _about_resource(resource: ResourceStatus) -> Iterator[Finding]:
    if resource.problem:
        yield agent.problem(f"kubelet lacks {resource.name}: {resource.problem}")
    for device in resource.devices:
        if device.health == "unhealthy":
            yield Check(resource.plugin).problem(f"{device.name} is unhealthy: {device.reason}")
