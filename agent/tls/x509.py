"""Two facts from the first certificate in a PEM file. The standard library parses only a peer's.

`cryptography` is imported at the first call, because most nodes never make one and would pay for it
in memory. That import blocks, so make the first call on a thread.
"""

import asyncio
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from agent.errors import AgentError

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

NODE_USER = "system:node:"


def node_name(pem: bytes) -> str | None:
    """The node that a kubelet's client certificate is for."""
    try:
        certificate = _first_certificate(pem)
    except ValueError:
        return None  # the connection that uses it will say so
    if certificate is None:
        return None
    from cryptography.x509 import NameOID

    users = [str(name.value) for name in certificate.subject if name.oid == NameOID.COMMON_NAME]
    return next((u.removeprefix(NODE_USER) for u in users if u.startswith(NODE_USER)), None)


async def node_name_aside(pem: bytes) -> str | None:
    """As `node_name`, in a child process. Every node asks this once, and none should keep 9 MiB."""
    if not pem:
        return None
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__),
        cwd=Path(__file__).parents[2],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    name, _ = await child.communicate(pem)
    if child.returncode:
        raise AgentError("cannot read the node's name from the client certificate; set nodeName")
    return name.decode() or None


def expiry(pem: bytes) -> datetime | None:
    """Return None if there is no certificate. Raise ValueError if it is damaged."""
    certificate = _first_certificate(pem)
    return certificate.not_valid_after_utc if certificate else None


def _first_certificate(pem: bytes) -> "Certificate | None":
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        return None
    from cryptography.x509 import load_pem_x509_certificate

    return load_pem_x509_certificate(pem)


if __name__ == "__main__":
    print(node_name(sys.stdin.buffer.read()) or "", end="")
