"""The ResourceClaimTemplate for a wish. Its name tells its content, so pods share it. Pure."""

import hashlib
import json
from collections.abc import Iterator

from agent.cluster.kinds import CLAIM_TEMPLATES, Json
from agent.cluster.runtime.manifests import header
from agent.controllers.gpu_webhook.wishes import Choice, Wish
from agent.plugins.vgpu.settings import DRIVER

# Keeps a share off GPUs that cannot limit it. Without the feature gate the server refuses this,
# where it would drop the amounts in silence.
SHAREABLE = "device.allowMultipleAllocations"
# In HAMi a pod without a limit on cores never shares a GPU whose cores are all taken. So it claims
# the least that can be claimed, which Prepare reads as no limit.
NO_CORE_LIMIT = "1m"

_OURS = f'device.attributes["{DRIVER.name}"]'


def template_for(wish: Wish, choice: Choice) -> Json:
    name = f"gpu-{wish.count}x"
    exactly: Json = {"deviceClassName": DRIVER.name}
    selectors = list(_selectors(choice))
    constraints = []
    if choice.one_numa_node and wish.count > 1:
        constraints.append({"matchAttribute": "resource.kubernetes.io/numaNode"})
    digest = hashlib.sha256(json.dumps([selectors, constraints]).encode()).hexdigest()[:16]
    suffix = f"-{digest}" if selectors or constraints else ""

    if not wish.is_whole:
        name += f"-{f'{wish.memory_mib}mi' if wish.memory_mib else 'all'}-{wish.cores}"
        amounts = {"memory": f"{wish.memory_mib}Mi"} if wish.memory_mib else {}
        exactly["capacity"] = {"requests": amounts | {"cores": str(wish.cores or NO_CORE_LIMIT)}}
        selectors.append(SHAREABLE)
    if selectors:
        exactly["selectors"] = [{"cel": {"expression": each}} for each in selectors]
    if wish.is_whole or wish.count == 1:
        requests = [{"name": "gpu", "exactly": exactly | {"count": wish.count}}]
    else:
        # One request with a count may get the same GPU twice.
        requests = [{"name": f"gpu-{n}", "exactly": exactly} for n in range(wish.count)]
        constraints.append({"distinctAttribute": f"{DRIVER.name}/uuid"})
    devices = {"requests": requests, **({"constraints": constraints} if constraints else {})}
    return {
        **header(CLAIM_TEMPLATES.api_version, CLAIM_TEMPLATES.name, name + suffix),
        "spec": {"spec": {"devices": devices}},
    }


def _selectors(choice: Choice) -> Iterator[str]:
    """JSON quotes ASCII text just as CEL does."""
    for negation, models in (("", choice.models), ("!", choice.not_models)):
        if models:
            tests = " || ".join(f"model.contains({json.dumps(each)})" for each in models)
            yield f"cel.bind(model, {_OURS}.productName.lowerAscii(), {negation}({tests}))"
    for negation, uuids in (("", choice.uuids), ("!", choice.not_uuids)):
        if uuids:
            yield f"{negation}({_OURS}.uuid in {json.dumps(uuids)})"
