"""The first configuration file: a few commented settings, chosen by what is on the host."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from agent.catalog import PLUGINS
from agent.config import Config

# The distributions that give kubelet another --root-dir.
POD_RESOURCES_SOCKETS = (
    Path("/var/lib/k0s/kubelet/pod-resources/kubelet.sock"),
    Path("/var/snap/microk8s/common/var/lib/kubelet/pod-resources/kubelet.sock"),
)


def first_config() -> str:
    paths = Config().paths
    sections = {entry.name: entry.starter(paths) for entry in PLUGINS if entry.starter}
    return render_first_config(sections, find_other_pod_resources_socket())


def find_other_pod_resources_socket() -> Path | None:
    for socket in POD_RESOURCES_SOCKETS:
        with contextlib.suppress(OSError):
            if socket.parent.is_dir():
                return socket
    return None


def render_first_config(sections: Mapping[str, Iterable[str]], pod_resources: Path | None) -> str:
    """`sections` are the lines of each plugin, and `pod_resources` is set if not the default."""
    lines = [
        "# Every key is optional: `device-agent config` prints them all, with their values.",
        "# After an edit: systemctl reload device-agent",
    ]
    if pod_resources:
        lines += ["", "kubelet:", f"  podResourcesSocket: {pod_resources}"]
    lines += ["", "plugins:"]
    for name, section in sections.items():
        lines += [f"  {name}:", *(f"    {line}" for line in section)]
    return "\n".join(lines) + "\n"
