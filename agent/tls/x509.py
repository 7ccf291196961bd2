"""Two facts from the first certificate in a PEM file. The standard library parses only a peer's.

`cryptography` is imported at the first call, because most nodes never make one and would pay for it
in memory. That import blocks, so make the first call on a thread.
"""

from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

NODE_USER = "system:node:"


def node_name(pem: bytes) -> str | None:
    """The node that a kubelet's client certificate is for. Raise ValueError if it is damaged."""
    if not (certificate := _first_certificate(pem)):
        return None
    from cryptography.x509 import NameOID

    users = [str(name.value) for name in certificate.subject if name.oid == NameOID.COMMON_NAME]
    return next((u.removeprefix(NODE_USER) for u in users if u.startswith(NODE_USER)), None)


def expiry(pem: bytes) -> datetime | None:
    """Return None if there is no certificate. Raise ValueError if it is damaged."""
    certificate = _first_certificate(pem)
    return certificate.not_valid_after_utc if certificate else None


def _first_certificate(pem: bytes) -> "Certificate | None":
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        return None
    from cryptography.x509 import load_pem_x509_certificate

    return load_pem_x509_certificate(pem)
