"""Any bytes are an .aocx with two IDs and a payload, or a BitstreamError."""

import contextlib

import atheris

with atheris.instrument_imports(include=["agent"]):
    from agent.plugins.fpga.bitstream import BitstreamError, parse_aocx

from tests.fuzz.harness import fuzz
from tests.support.bitstreams import aocx


def check(content):
    with contextlib.suppress(BitstreamError):
        found = parse_aocx(memoryview(content))
        assert len(bytes.fromhex(found.interface_id + found.afu_id)) == 32
        assert found.payload


if __name__ == "__main__":
    fuzz(check, [aocx(bits=bits, order=order) for bits in (32, 64) for order in "<>"])
