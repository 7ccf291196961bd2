"""Which proxy the environment names for a server, by the rules of kubelet and kubectl. Pure.

Python's own rules know no networks in NO_PROXY, and send even loopback addresses to the proxy.
"""

from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

_PORTS = {"http": 80, "https": 443}


def proxy_for(server: str, environment: Mapping[str, str]) -> str | None:
    """Raises `ValueError` if `server` is not a URL."""

    def variable(name: str) -> str:
        return environment.get(name.upper()) or environment.get(name, "")

    url = urlsplit(server)
    host, port = url.hostname or "", url.port or _PORTS.get(url.scheme)
    proxy = variable(f"{url.scheme}_proxy")
    exempt = ["localhost", "127.0.0.0/8", "::1", *variable("no_proxy").lower().split(",")]
    if not proxy or any(_covers(entry.strip().removesuffix(f":{port}"), host) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str) -> bool:
    """An entry is `*`, an address, a network, a domain, or `.domain` for its subdomains alone."""
    try:
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        subdomains = "." + entry.lstrip("*.")
        return entry in ("*", host) or (subdomains != "." and host.endswith(subdomains))
