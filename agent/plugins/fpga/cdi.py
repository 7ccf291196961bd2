"""The CDI specs that make the container runtime run our hook before a `region` container starts."""

import functools
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import agent
from agent.devices.model import ContainerEdits
from agent.host.files import write_atomically
from agent.plugins.fpga import hook_errors
from agent.plugins.fpga.names import HOOK_MODULE
from agent.plugins.fpga.sysfs import DRIVERS
from agent.settings.types import Paths

KIND = "intel.cdi.k8s.io/fpga"

# Kubelet gives the runtime two minutes to start a container. Ending sooner keeps the cause.
HOOK_TIMEOUT_SECONDS = 110


def qualified_name(card: str) -> str:
    return f"{KIND}={card}"


def cards_named_in(edits: ContainerEdits) -> list[str]:
    """The cards whose specs must exist for stored container edits to be replayed."""
    names = [name.removeprefix(qualified_name("")) for name in edits.cdi_devices]
    return [name for name in names if any(driver.fme.fullmatch(name) for driver in DRIVERS)]


def write_specs(cards: Iterable[str], paths: Paths, bitstream_dir: Path) -> None:
    """Make sure that each card has its spec. Blocks, and raises OSError."""
    for card in cards:
        write_atomically(*_spec_file(card, paths, bitstream_dir))


@functools.lru_cache(maxsize=64)  # each scan asks again, and no machine has more cards
def _spec_file(card: str, paths: Paths, bitstream_dir: Path) -> tuple[Path, bytes]:
    device = {"name": card, "containerEdits": {"hooks": [_hook(card, paths, bitstream_dir)]}}
    spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": [device]}
    # JSON is YAML. This is the file that Intel's plugin writes, and it must be replaced:
    # the runtime refuses a device that two files define.
    path = paths.cdi_dir / f"{KIND.replace('/', '-')}-{card}.yaml"
    return path, json.dumps(spec, indent=2, ensure_ascii=False).encode() + b"\n"


def _hook(card: str, paths: Paths, bitstream_dir: Path) -> dict[str, object]:
    # Our own interpreter and our own package, however they were installed. The hook needs only
    # the standard library, so -S spares it the start-up of site-packages. -P keeps the working
    # directory, which the runtime chooses, out of the search for modules.
    return {
        "hookName": "createRuntime",
        "path": sys.executable,
        "args": [
            *(sys.executable, "-S", "-P", "-m", HOOK_MODULE),
            f"--card={card}",
            f"--sysfs={paths.sysfs}",
            f"--dev={paths.dev}",
            f"--bitstreams={bitstream_dir}",
        ],
        "env": [
            f"PYTHONPATH={Path(agent.__file__).parent.parent}",
            f"{hook_errors.VARIABLE}={hook_errors.directory(paths.runtime_dir)}",
        ],
        "timeout": HOOK_TIMEOUT_SECONDS,
    }
