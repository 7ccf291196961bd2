"""The plugin's section of the first configuration file."""

from agent.plugins.fpga import sysfs
from agent.settings.types import Paths


def starter(paths: Paths) -> list[str]:
    return section_for(count_cards(paths))


def count_cards(paths: Paths) -> int:
    try:
        return len(sysfs.scan(paths.sysfs))
    except OSError:
        return 0


def section_for(cards: int) -> list[str]:
    return [
        f"# Intel FPGAs found at installation: {cards}. Later ones are served too.",
        "# af serves them as they are programmed, and region programs them for each pod.",
        "mode: af",
    ]
