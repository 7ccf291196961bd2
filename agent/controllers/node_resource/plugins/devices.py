"""GPUDeviceResource and RDMADeviceResource: the totals of koordlet's Device object."""

from agent.cluster.selectors import dependants
from agent.controllers.node_resource.amounts import Number
from agent.controllers.node_resource.model import Inputs, Offer, Sum, Term, known
from agent.controllers.node_resource.names import (
    GPU_CORE,
    GPU_RESOURCES,
    GPU_SHARED,
    GPU_VENDOR_LABEL,
    GPU_WHOLE,
    RDMA_RESOURCE,
)
from agent.controllers.node_resource.objects import DeviceFacts

# Koordinator counts a whole device as 100.
WHOLE = 100


def gpu(inputs: Inputs, earlier: Offer) -> Offer:
    if not inputs.strategy.enable:
        return Offer()
    device: DeviceFacts = known(inputs.device)
    if not device.gpus:
        return Offer(resources=dict.fromkeys(GPU_RESOURCES, Sum(note="no healthy GPU is listed")))
    totals = dict(device.gpu_totals)
    if device.labels.get(GPU_VENDOR_LABEL, "") in ("", "nvidia"):
        totals[GPU_WHOLE] = totals.get(GPU_CORE, 0)
    if inputs.gpu_shared:
        totals[GPU_SHARED] = WHOLE * device.gpus
    sums = {name: _sum(value, device.gpus) for name, value in totals.items()}
    pods = {pod.key: pod.selection for pod in inputs.pods if pod.selection and inputs.protect_pods}
    waiting = dependants(pods, inputs.node.labels, device.labels)
    return Offer(
        resources=sums,
        labels={key: value for key, value in device.labels.items() if key not in waiting},
        warnings=tuple(
            f"label {key} stays as it is for pod {pod}, which selects it"
            for key, pod in waiting.items()
        ),
    )


def rdma(inputs: Inputs, earlier: Offer) -> Offer:
    if not inputs.strategy.enable:
        return Offer()
    device: DeviceFacts = known(inputs.device)
    cards = device.rdma_cards
    value = _sum(WHOLE * cards, cards) if cards else Sum(note="no healthy RDMA card is listed")
    return Offer(resources={RDMA_RESOURCE: value})


def _sum(value: Number, count: int) -> Sum:
    listed = Sum((Term("devices", value, f"{count} healthy"),))
    # A Device may hold a negative quantity, for which the server would refuse our whole patch.
    return listed.at_least(0, "overdrawn", "the value is never below 0").rounded()
