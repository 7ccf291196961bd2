"""Two facts from a PEM certificate. The standard library can only parse a peer's."""

import base64
import re
from datetime import UTC, datetime

_FIRST = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END", re.DOTALL)
# In DER: the commonName OID, a string tag, a length of one or two bytes, and the text.
_NODE = re.compile(rb"\x06\x03\x55\x04\x03[\x0c\x13]\x81?(.)(system:node:.*)", re.DOTALL)
# In DER: a sequence of two times, each with a year of two digits or four.
_VALIDITY = re.compile(rb"\x30.(?:\x17\x0d|\x18\x0f)\d+Z(?:\x17\x0d|\x18\x0f)(\d+)Z", re.DOTALL)


def node_name(pem: bytes) -> str | None:
    """The node that a kubelet's client certificate is for."""
    found = _NODE.search(_der(pem))
    return found[2][: ord(found[1])].decode().removeprefix("system:node:") if found else None


def expiry(pem: bytes) -> datetime | None:
    found = _VALIDITY.search(_der(pem))
    if not found:
        return None
    digits = found[1].decode()
    form = "%y%m%d%H%M%S" if len(digits) == 12 else "%Y%m%d%H%M%S"
    return datetime.strptime(digits, form).replace(tzinfo=UTC)


def _der(pem: bytes) -> bytes:
    found = _FIRST.search(pem)
    return base64.b64decode(found[1]) if found else b""
