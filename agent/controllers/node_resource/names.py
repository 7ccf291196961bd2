"""The names of the plugins, and of what each one owns on a Node."""

from collections.abc import Sequence

NORMALIZATION = "CPUNormalization"
AMPLIFICATION = "ResourceAmplification"
MID = "MidResource"
BATCH = "BatchResource"
GPU = "GPUDeviceResource"
RDMA = "RDMADeviceResource"
# In the order in which they run: amplification and batch use the normalization ratio.
PLUGINS = (NORMALIZATION, AMPLIFICATION, MID, BATCH, GPU, RDMA)

# Each pair is (millicores, bytes).
BATCH_RESOURCES = ("kubernetes.io/batch-cpu", "kubernetes.io/batch-memory")
MID_RESOURCES = ("kubernetes.io/mid-cpu", "kubernetes.io/mid-memory")
IDLE_RESOURCES = BATCH_RESOURCES + MID_RESOURCES

GPU_WHOLE = "koordinator.sh/gpu"
GPU_CORE = "koordinator.sh/gpu-core"
GPU_SHARED = "koordinator.sh/gpu.shared"
GPU_SUMMED = (
    GPU_CORE,
    "koordinator.sh/gpu-memory",
    "koordinator.sh/gpu-memory-ratio",
    "huawei.com/npu-core",
    "huawei.com/npu-cpu",
    "huawei.com/npu-dvpp",
)
GPU_RESOURCES = (GPU_WHOLE, GPU_SHARED, *GPU_SUMMED)
RDMA_RESOURCE = "koordinator.sh/rdma"
RESOURCES = (*IDLE_RESOURCES, *GPU_RESOURCES, RDMA_RESOURCE)

NODE_PREFIX = "node.koordinator.sh/"
GPU_VENDOR_LABEL = NODE_PREFIX + "gpu-vendor"
GPU_LABELS = (GPU_VENDOR_LABEL, NODE_PREFIX + "gpu-model", NODE_PREFIX + "gpu-driver-version")
ORIGIN_ANNOTATION = NODE_PREFIX + "originExtendedAllocatable"
NORMALIZATION_ANNOTATION = NODE_PREFIX + "cpu-normalization-ratio"
AMPLIFICATION_ANNOTATION = NODE_PREFIX + "resource-amplification-ratio"
EXPLAIN_LABEL = "device-agent/explain"

# In `stateDir`, from the controller's first start until all that it published is withdrawn.
PUBLISHED_FILE = "node-resources.json"


def enabled_plugins(items: Sequence[str]) -> tuple[str, ...]:
    """Read a list of `Name`, `-Name` and `*`. The first item that names a plugin decides."""
    decided: dict[str, bool] = {}
    for item in items:
        name = item.removeprefix("-")
        if item != "*" and name not in PLUGINS:
            raise ValueError(
                f"{item!r} is not a plugin; use *, or any of {', '.join(PLUGINS)}, "
                "with - before a name to switch it off"
            )
        decided.setdefault(name, name == item)
    return tuple(name for name in PLUGINS if decided.get(name, "*" in items))
