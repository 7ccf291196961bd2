"""The names that the plugin, the hook and the webhook must agree on. Pure.

They are those of Intel's plugin, so that pods and mappings written for it work unchanged.
"""

import base64
import re
from typing import Literal

Mode = Literal["af", "region", "regiondevel"]

DOMAIN = "fpga.intel.com"
PREFIX = f"{DOMAIN}/"
AF_PREFIX = f"{PREFIX}af-"
REGION_PREFIX = f"{PREFIX}region-"

# Ours alone. Two modes share their resource names, so only a selector can tell such nodes apart.
MODE_LABEL = "device-agent/fpga.mode"

HOOK_MODULE = "agent.plugins.fpga.hook"

REGION_VARIABLE = "FPGA_REGION"
AFU_VARIABLE = "FPGA_AFU"
_PAIR_VARIABLE = re.compile(rf"({REGION_VARIABLE}|{AFU_VARIABLE})_([0-9]{{1,9}})")

_HEX_BYTES = re.compile(r"(?:[0-9a-f]{2})+")
_UUID_DIGITS = 32


def normalise(text: str) -> str:
    """Bring an ID into the form in which IDs are compared."""
    return text.strip().lower().replace("-", "")


def is_hex(text: str) -> bool:
    """Say whether this is one or more whole bytes in lower-case hex."""
    return _HEX_BYTES.fullmatch(text) is not None


def is_uuid(text: str) -> bool:
    """Say whether this is an ID as a card reports it."""
    return len(text) == _UUID_DIGITS and is_hex(text)


def af_resource(interface_id: str, afu_id: str) -> str:
    """The resource of ports that hold this function. Raise ValueError unless both IDs are hex."""
    for text in (interface_id, afu_id):
        if not is_hex(text):
            raise ValueError(f"{text!r} is not an even number of hex digits")
    # In hex, the two IDs would not fit the 63 characters that a name may have.
    packed = base64.urlsafe_b64encode(bytes.fromhex(interface_id + afu_id)).decode().rstrip("=")
    return f"{AF_PREFIX}{interface_id[:3]}.{afu_id[:3]}.{packed}"


def region_resource(interface_id: str) -> str:
    """The resource of whole cards that have this static image."""
    return REGION_PREFIX + interface_id


def split_pair_variable(name: str) -> tuple[str, str] | None:
    """Split `FPGA_AFU_2` into `FPGA_AFU` and `2`. Any other kind of name gives None."""
    match = _PAIR_VARIABLE.fullmatch(name)
    return (match[1], match[2]) if match else None
