"""The calculation for one node: run the plugins, then keep the floor. Pure.

A plugin that lacks an input or fails leaves what it owns as it is, and the others go on.

The floor is our one departure from Koordinator's numbers. A kubelet that restarts admits its pods
anew, and fails those whose requests the Node no longer covers; so no batch or mid resource is
offered below what live pods request.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from agent.controllers.node_resource import names
from agent.controllers.node_resource.model import Inputs, Offer, SkippedError
from agent.controllers.node_resource.plugins.batch import batch
from agent.controllers.node_resource.plugins.devices import gpu, rdma
from agent.controllers.node_resource.plugins.mid import mid
from agent.controllers.node_resource.plugins.ratios import amplification, normalization
from agent.controllers.node_resource.zones import ZoneValues, batch_by_zone

# Each is given what the plugins before it have offered.
_PLUGINS: dict[str, Callable[[Inputs, Offer], Offer]] = {
    names.NORMALIZATION: normalization,
    names.AMPLIFICATION: amplification,
    names.MID: mid,
    names.BATCH: batch,
    names.GPU: gpu,
    names.RDMA: rdma,
}

FLOOR_TERM = "floor"


class Calculation(Struct, frozen=True, kw_only=True):
    offer: Offer
    floors: Mapping[str, int] = {}
    """What live pods request, for the resources that they protect."""
    skipped: Mapping[str, str] = {}
    """The reason, by plugin. So is `failed`."""
    failed: Mapping[str, str] = {}
    zones: ZoneValues = {}


def calculate(inputs: Inputs, plugins: Sequence[str] = names.PLUGINS) -> Calculation:
    offer = Offer(warnings=inputs.strategy.warnings)
    skipped, failed = {}, {}
    for name in plugins:
        try:
            offer |= _PLUGINS[name](inputs, offer)
        except SkippedError as error:
            skipped[name] = str(error)
        except (ValueError, ArithmeticError) as error:
            failed[name] = str(error)
    floors = _floors(inputs, offer) if inputs.protect_pods else {}
    raised = {
        name: offer.resources[name].at_least(floor, FLOOR_TERM, f"live pods request {floor}")
        for name, floor in floors.items()
    }
    return Calculation(
        offer=offer | Offer(resources=raised),
        floors=floors,
        skipped=skipped,
        failed=failed,
        zones=batch_by_zone(inputs, offer),
    )


def _floors(inputs: Inputs, offer: Offer) -> dict[str, int]:
    floors: Counter[str] = Counter()
    for pod in inputs.pods:
        for name, request in pod.lent_requests:
            if request and name in offer.resources:
                floors[name] += request
    return dict(floors)
