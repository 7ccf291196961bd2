"""What the DRA front end needs from the cluster: DeviceClasses, and rights that kubelet has."""

import json

from agent.cluster.kinds import DEVICE_CLASSES, NODES, PODS, RESOURCE_CLAIMS, RESOURCE_SLICES, Json
from agent.cluster.runtime.manifests import WATCH, Requirements, Rule, header
from agent.devices.model import Driver
from agent.plugins.fpga.settings import DRIVER as FPGA
from agent.plugins.vgpu.settings import DRIVER as GPU

SETTING, OLDEST_MINOR = "frontEnd: dra", 34

_NODE = Requirements(
    rules=(
        Rule(RESOURCE_SLICES, (*WATCH, "create", "update", "delete")),
        Rule(RESOURCE_CLAIMS, ("get",)),
        Rule(NODES, WATCH),
        Rule(PODS, ("get", *WATCH)),
        Rule(PODS, ("patch",), "status"),
    ),
    oldest_minors={SETTING: OLDEST_MINOR},
)


def gpu_classes() -> Requirements:
    classes = (
        # Where the gate DRAExtendedResource is off, the server drops that name.
        _device_class(GPU.name, GPU, "gpu", extendedResourceName="nvidia.com/gpu"),
        _device_class("hami-core-gpu.project-hami.io", GPU, "gpu"),
        _device_class("slice.nvidia.com", GPU, "slice"),
        _device_class("mig.nvidia.com", GPU, "mig"),
    )
    return Requirements(objects=classes)


def gpu_requirements() -> Requirements:
    return _NODE + gpu_classes()


def fpga_requirements() -> Requirements:
    return _NODE + Requirements(objects=(_device_class(FPGA.name, FPGA, "port"),))


def _device_class(name: str, driver: Driver, kind: str, **more: str) -> Json:
    domain = json.dumps(driver.name)
    selects = f'device.driver == {domain} && device.attributes[{domain}].type == "{kind}"'
    return {
        **header(DEVICE_CLASSES.api_version, DEVICE_CLASSES.name, name),
        "spec": {"selectors": [{"cel": {"expression": selects}}], **more},
    }
