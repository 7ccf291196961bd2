"""The Neural Processing Unit."""

from agent.controllers.operator.kinds.parts import Shared, flag, read_only
from agent.controllers.operator.model import PluginKind, Pod, Spec


class NpuSpec(Spec, frozen=True):
    shared_dev_num: Shared = 1


def npu_pod(spec: NpuSpec) -> Pod:
    return Pod(
        cpu=("40m", "100m"),
        memory=("45Mi", "90Mi"),
        flags=flag("-shared-dev-num", spec.shared_dev_num),
        volumes=[read_only("devfs", "/dev/accel"), read_only("sysfsaccel", "/sys/class/accel")],
        mounts_token=True,
    )


NPU = PluginKind(name="npu", spec=NpuSpec, pod=npu_pod)
