"""The administrator's client. It shares no code with the agent's, so it can judge that one.

A ``kind`` is a kind or a plural in any case: ``Pod``, ``pods``. Objects are plain dicts.
"""

import ssl
from urllib.parse import urlencode

import yaml

from tests.support.wait import wait_until


class Api:
    def __init__(self, machine, url, authority_file, client_pem):
        self.machine = machine
        self.url = url
        self._tls = ssl.create_default_context(cafile=authority_file)
        self._tls.load_cert_chain(client_pem)
        self._resources = {}

    def request(self, method, path, body=None, content_type="application/json"):
        """Send one request and return the Response, whatever its status."""
        headers = {"Content-Type": content_type}
        return self.machine.http(
            self.url + path, body, method=method, headers=headers, tls=self._tls
        )

    def get(self, kind, name, namespace="default"):
        """Return the object, or None if there is none."""
        response = self.request("GET", self.path_of(kind, name, namespace))
        return None if response.status == 404 else _checked(response)

    def list(self, kind, namespace=None, labels=""):
        query = urlencode({"labelSelector": labels})
        found = _checked(self.request("GET", f"{self.path_of(kind, '', namespace)}?{query}"))
        return found.get("items", [])  # 1.30 leaves it out of some empty lists

    def create(self, manifest):
        path = self.path_of(manifest["kind"], "", _namespace_of(manifest))
        return _checked(self.request("POST", path, manifest))

    def apply(self, *manifests):
        """Create or update objects, each a dict or YAML text of any number. Return the last."""
        applied = None
        for manifest in _documents(manifests):
            kind, name = manifest["kind"], manifest["metadata"]["name"]
            path = self.path_of(kind, name, _namespace_of(manifest))
            query = "?fieldManager=test&force=true"
            applied = _checked(
                self.request("PATCH", path + query, manifest, "application/apply-patch+yaml")
            )
            if kind == "CustomResourceDefinition":
                self._wait_until_served(manifest)
        return applied

    def patch(self, kind, name, patch, namespace="default", subresource=""):
        """Send a dict as a merge patch, or a list as a JSON patch."""
        path = f"{self.path_of(kind, name, namespace)}/{subresource}".rstrip("/")
        style = "merge" if isinstance(patch, dict) else "json"
        return _checked(self.request("PATCH", path, patch, f"application/{style}-patch+json"))

    def delete(self, kind, name, namespace="default", grace=None):
        """Ask for the object's deletion, if it exists, without waiting for it."""
        options = {"gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        response = self.request("DELETE", self.path_of(kind, name, namespace), options)
        if response.status != 404:
            _checked(response)

    def path_of(self, kind, name="", namespace=None):
        def known():
            if kind.lower() not in self._resources:
                self._discover()
            return self._resources.get(kind.lower())

        prefix, resource = wait_until(known, f"the API server to serve {kind}", timeout=15)
        scope = f"/namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return f"{prefix}{scope}/{resource['name']}/{name}".rstrip("/")

    def items_at(self, path, key):
        """Return the list under ``key``, or an empty one if ``path`` is not served just now."""
        response = self.request("GET", path)
        return response.json()[key] if response.status == 200 else []

    def _discover(self):
        groups = _checked(self.request("GET", "/apis"))["groups"]
        prefixes = [f"/apis/{group['preferredVersion']['groupVersion']}" for group in groups]
        for prefix in ("/api/v1", *prefixes):
            for resource in self.items_at(prefix, "resources"):
                if "/" not in resource["name"]:
                    for name in (resource["name"], resource["kind"].lower()):
                        self._resources.setdefault(name, (prefix, resource))

    def _wait_until_served(self, definition):
        path = "/".join(served_at(definition))
        wait_until(lambda: self.request("GET", path).status == 200, path)


def served_at(definition):
    """Return the path prefix and the plural of a CustomResourceDefinition's objects."""
    spec = definition["spec"]
    version = next(each["name"] for each in spec["versions"] if each["served"])
    return f"/apis/{spec['group']}/{version}", spec["names"]["plural"]


def _documents(manifests):
    for manifest in manifests:
        if isinstance(manifest, str):
            yield from filter(None, yaml.safe_load_all(manifest))
        else:
            yield manifest


def _namespace_of(manifest):
    return manifest["metadata"].get("namespace", "default")


def _checked(response):
    assert 200 <= response.status < 300, f"API server: {response.status} {response.text}"
    return response.json()
