"""Any bytes are a .gbs with two IDs and a payload, or a BitstreamError."""

import contextlib

import atheris

with atheris.instrument_imports(include=["agent"]):
    from agent.plugins.fpga.bitstream import BitstreamError, parse_gbs

from tests.fuzz.harness import fuzz
from tests.support.bitstreams import framed, gbs


def check(content):
    # Few mutations keep the length field right, so the bytes are also tried as metadata.
    for image in (content, framed(content)):
        with contextlib.suppress(BitstreamError):
            found = parse_gbs(memoryview(image))
            assert len(bytes.fromhex(found.interface_id + found.afu_id)) == 32
            assert found.payload


if __name__ == "__main__":
    fuzz(check, [gbs(), gbs(payload=b"")[len(framed(b"", b"")) :]])
