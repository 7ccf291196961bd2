"""Sends a pod through the webhook as the API server would, short of the network."""

import base64
import json

import jsonpatch
import msgspec

from agent.controllers.fpga_webhook.mappings import (
    MappingObject,
    Mappings,
    read_function,
    read_region,
)
from agent.controllers.fpga_webhook.review import review
from agent.webhooks.admission import AdmissionResponse, decode_request, encode_response

PODS = {"namespace": "default", "resource": {"group": "", "version": "v1", "resource": "pods"}}


class Webhook:
    def __init__(self, *objects):
        self.mappings = Mappings()
        self._cache = {}
        for each in objects:
            self.apply(each)

    def apply(self, found):
        read = read_region if found["kind"] == "FpgaRegion" else read_function
        new = read(msgspec.convert(found, MappingObject))
        self.mappings.change(self._cache.get(_key(found)), new)
        self._cache[_key(found)] = new

    def delete(self, found):
        self.mappings.change(self._cache.pop(_key(found)), None)

    def patch(self, pod, fields=PODS, **options):
        """Return the patch as it arrives, or raise RefusalError."""
        body = {"request": {"uid": "1", "operation": "CREATE", **fields, "object": pod}}
        request = decode_request(json.dumps(body).encode())
        decision = AdmissionResponse(patch=review(request, self.mappings, **options))
        response = json.loads(encode_response(request, decision))["response"]
        return json.loads(base64.b64decode(response["patch"])) if "patch" in response else []

    def admit(self, pod, fields=PODS):
        """Return the patched pod, having seen it pass again untouched."""
        patched = jsonpatch.apply_patch(pod, self.patch(pod, fields))
        assert self.patch(patched, fields) == []
        return patched


def _key(found):
    return found["kind"], found["metadata"]["namespace"], found["metadata"]["name"]


def container(asks, env=None, name="main"):
    """``asks`` maps names to quantities. A name with no slash gets the FPGA prefix."""
    amounts = {key if "/" in key else f"fpga.intel.com/{key}": str(n) for key, n in asks.items()}
    resources = {"limits": amounts, "requests": dict(amounts)}
    return {"name": name, "resources": resources, **({} if env is None else {"env": list(env)})}


def pod(asks, env=None, **spec):
    return {"metadata": {"name": "pod"}, "spec": {"containers": [container(asks, env)], **spec}}


def is_reserved(variable):
    return variable["name"].startswith(("FPGA_REGION", "FPGA_AFU"))
