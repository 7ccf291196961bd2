"""What the SGX webhook needs from the cluster: only to be asked."""

from agent.cluster.kinds import PODS
from agent.cluster.runtime.manifests import Requirements, Webhook
from agent.controllers.sgx_webhook.patcher import EPC
from agent.controllers.sgx_webhook.settings import SgxWebhookSettings

PATH = "/mutate--v1-pod"

_ASKS_FOR_EPC = (
    "(object.spec.containers + object.spec.?initContainers.orValue([])).exists(container, "
    f"'{EPC}' in container.?resources.?limits.orValue({{}}) || "
    f"'{EPC}' in container.?resources.?requests.orValue({{}}))"
)


def requirements(settings: SgxWebhookSettings) -> Requirements:
    webhook = Webhook(
        name="pods.sgx.intel.com",
        type="Mutating",
        path=PATH,
        kind=PODS,
        operations=("CREATE",),
        match_conditions={"asks-for-epc": _ASKS_FOR_EPC},
        failure_policy="Ignore",
    )
    return Requirements(webhooks=(webhook,))
