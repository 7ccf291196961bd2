"""The plugin's section of the first configuration file."""

from agent.plugins.vgpu.pci import nvidia_gpus
from agent.settings.types import Paths


def starter(paths: Paths) -> list[str]:
    return section_for(len(nvidia_gpus(paths.sysfs)))


def section_for(gpus: int) -> list[str]:
    return [
        f"# NVIDIA GPUs found at installation: {gpus}. Later ones are served too.",
        "# 1 gives a pod a whole GPU, and 4 lets four pods share each.",
        "splitCount: 1",
    ]
