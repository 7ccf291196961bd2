"""The `plugins.vgpu` section."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from agent.core.settings import ResourceName, Section


class VgpuSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve NVIDIA GPUs once a driver is there.")] = True
    resource_name: Annotated[ResourceName, Meta(description="The name that pods request.")] = (
        ResourceName("nvidia.com/gpu")
    )
    split_count: Annotated[int, Meta(ge=1, description="Slices per GPU.")] = 1
    memory_scaling: Annotated[float, Meta(gt=0, description="Above 1 overcommits memory.")] = 1.0
    core_scaling: Annotated[float, Meta(gt=0, description="Above 1 overcommits cores.")] = 1.0
    policy: Annotated[Literal["spread", "pack"], Meta(description="Where slices go.")] = "spread"
    legacy_preferred: Annotated[bool, Meta(description="Remap slices in Allocate.")] = False
    device_list_strategy: Annotated[
        Literal["envvar", "volume-mounts", "cdi"], Meta(description="How a GPU is passed in.")
    ] = "envvar"
    limit_library: Annotated[Path | None, Meta(description="Host path of libvgpu.so.")] = None
