"""Both readers give a bitstream or a clear error, whatever the file holds."""

import contextlib
import gzip
import json
import os
import struct
import subprocess
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.plugins.fpga import bitstream
from agent.plugins.fpga.bitstream import BitstreamError, load, parse_aocx, parse_gbs
from tests.support.bitstreams import (
    MAGIC,
    OPENCL_AFU,
    OPENCL_HASH,
    aocx,
    aocx_around,
    elf,
    framed,
    gbs,
    install,
    metadata,
)
from tests.support.fpga import ARRIA10, NLB0, NLB3, STRATIX10
from tests.support.needs import need_programs

DCP10 = "ce48969398f05f33946d560708be108a"
READERS = [
    pytest.param(parse_gbs, gbs(), id="gbs"),
    pytest.param(parse_aocx, aocx(), id="aocx-64"),
    pytest.param(parse_aocx, aocx(bits=32), id="aocx-32"),
]


def with_image(**changes):
    return framed(json.dumps({"afu-image": metadata()["afu-image"] | changes}).encode())


@pytest.mark.parametrize(("interface_id", "afu_id"), [(ARRIA10, NLB0), (DCP10, NLB3)])
def test_intels_good_samples_parse(shared, interface_id, afu_id):
    found = load(shared / "data/intel/bitstreams/good", interface_id, afu_id)
    assert found == (interface_id, afu_id, b"\n")


@pytest.mark.parametrize("name", [f"{NLB3}.gbs", "d7724dc4a4a3c413f89e433683f9040b.aocx"])
def test_intels_broken_samples_are_refused(shared, name):
    with pytest.raises(BitstreamError, match=f"{name} is broken"):
        load(shared / "data/intel/bitstreams/broken", DCP10, name.partition(".")[0])


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("order", "<>")
def test_an_aocx_of_any_elf_layout_gives_its_inner_gbs(bits, order):
    found = parse_aocx(memoryview(aocx(bits=bits, order=order)))
    assert found == (ARRIA10, OPENCL_AFU, OPENCL_AFU.encode())


def test_an_aocx_made_by_binutils_parses(tmp_path):
    need_programs("gcc", "objcopy")
    (tmp_path / "content").write_bytes(gzip.compress(gbs()))
    subprocess.run(["gcc", "-c", "-xc", os.devnull, "-o", "empty.o"], cwd=tmp_path, check=True)
    for section in (".acl.gbs.gz", ".acl.fpga.bin"):
        command = ["objcopy", f"--add-section={section}=content", "empty.o", "wrapped"]
        subprocess.run(command, cwd=tmp_path, check=True)
        (tmp_path / "wrapped").replace(tmp_path / "content")
    assert parse_aocx(memoryview((tmp_path / "content").read_bytes())).afu_id == NLB0


@pytest.mark.parametrize("padding", [b" ", b"\0"])
def test_metadata_may_be_8191_bytes_long(padding):
    text = json.dumps(metadata()).encode().ljust(8191, padding)
    assert parse_gbs(memoryview(framed(text))).payload == b"payload"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"x" + gbs()[1:], "does not start like", id="wrong-magic"),
        pytest.param(MAGIC + b"\1", "ends in its header", id="half-a-length"),
        pytest.param(framed(b""), "claims 0 bytes", id="no-metadata"),
        pytest.param(framed(b" " * 8192), "claims 8192 bytes", id="too-much-metadata"),
        pytest.param(gbs(payload=b""), "ends before its payload", id="empty-payload"),
        pytest.param(framed(b"{]"), "not JSON", id="not-json"),
        pytest.param(framed(b"[" * 8000), "not JSON", id="deep-json"),
        pytest.param(framed(b"9" * 8000), "not JSON", id="huge-number"),
        pytest.param(framed(b"[]"), "no afu-image", id="not-an-object"),
        pytest.param(with_image(**{"accelerator-clusters": []}), "exactly one", id="no-cluster"),
        pytest.param(with_image(**{"accelerator-clusters": [1, 2]}), "exactly one", id="two"),
        pytest.param(with_image(**{"accelerator-clusters": [1]}), "no accelerator-type", id="int"),
        pytest.param(with_image(**{"interface-uuid": "../x"}), "not a UUID", id="not-an-id"),
        pytest.param(with_image(**{"interface-uuid": 7}), "not a UUID", id="not-text"),
    ],
)
def test_a_broken_gbs_is_explained(content, cause):
    with pytest.raises(BitstreamError, match=cause):
        parse_gbs(memoryview(content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(gbs(), "not an ELF file", id="a-gbs"),
        pytest.param(b"\x7fELF\3\1", "class or byte order", id="unknown-class"),
        pytest.param(elf({".acl.fpga.binary": b""}), r"no section \.acl\.fpga\.bin", id="prefix"),
        pytest.param(elf({".acl.fpga.bin": elf({})}), r"no section \.acl\.gbs\.gz", id="hollow"),
        pytest.param(aocx_around(gbs()), "cannot be unpacked", id="not-gzip"),
        pytest.param(aocx_around(gzip.compress(gbs())[:-4]), "cannot be unpacked", id="cut-gzip"),
        pytest.param(aocx_around(b""), "does not start like", id="empty-section"),
        pytest.param(aocx()[:58] + struct.pack("<3H", 0, 9, 1), "too short", id="no-stride"),
        pytest.param(aocx()[:60] + bytes(4) + aocx()[64:], "no table of", id="no-sections"),
    ],
)
def test_a_broken_aocx_is_explained(content, cause):
    with pytest.raises(BitstreamError, match=cause):
        parse_aocx(memoryview(content))


@pytest.mark.parametrize(("parse", "whole"), READERS)
def test_every_truncation_is_refused(parse, whole):
    # A .gbs does not record the length of its payload, so only the card can miss a part of that.
    for length in range(len(whole) - (len(NLB0) - 1 if parse is parse_gbs else 0)):
        with pytest.raises(BitstreamError, match=r"\w"):
            parse(memoryview(whole[:length]))


@pytest.mark.parametrize(("parse", "whole"), READERS)
@settings(max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(0, 2000), st.binary(min_size=1, max_size=8))))
def test_corruption_gives_a_bitstream_or_our_error_in_little_memory(parse, whole, edits):
    content = bytearray(whole)
    for where, junk in edits:
        where %= len(whole)
        content[where : where + len(junk)] = junk
    with peak_memory_below(4 * 2**20), contextlib.suppress(BitstreamError):
        found = parse(memoryview(content))
        assert (len(found.interface_id), len(found.afu_id)) == (32, 32)
        assert found.payload


@contextlib.contextmanager
def peak_memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_a_gzip_that_expands_past_a_gibibyte_is_refused_without_being_held():
    bomb = aocx_around(gzip.compress(gbs()) + gzip.compress(bytes(2**23)) * 2**7)
    with peak_memory_below(16 * 2**20), pytest.raises(BitstreamError, match="past 1 GiB"):
        parse_aocx(memoryview(bomb))


def test_a_gbs_wins_over_an_aocx(tmp_path):
    install(tmp_path, ARRIA10, f"{NLB0}.aocx", aocx())
    assert load(tmp_path, ARRIA10, NLB0).afu_id == OPENCL_AFU
    install(tmp_path, ARRIA10, f"{NLB0}.gbs", gbs())
    assert load(tmp_path, ARRIA10, NLB0).afu_id == NLB0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (f"{NLB0}.gbs", gbs(STRATIX10), f"is built for interface {STRATIX10}"),
        (f"{OPENCL_HASH}.aocx", aocx(STRATIX10), f"is built for interface {STRATIX10}"),
        (f"{NLB0}.gbs", gbs(afu_id=NLB3), f"holds function {NLB3}"),
    ],
    ids=["gbs-for-another-card", "aocx-for-another-card", "another-function"],
)
def test_a_file_must_be_what_its_name_says(tmp_path, name, content, cause):
    path = install(tmp_path, ARRIA10, name, content)
    with pytest.raises(BitstreamError, match=f"{path} {cause}"):
        load(tmp_path, ARRIA10, path.stem)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_regular_file_is_read(tmp_path, make):
    (tmp_path / ARRIA10).mkdir()
    make(tmp_path / ARRIA10 / f"{NLB0}.gbs")
    with pytest.raises(BitstreamError, match="not a regular file"):
        load(tmp_path, ARRIA10, NLB0)


def test_an_oversized_file_is_refused(tmp_path):
    os.truncate(install(tmp_path, ARRIA10, f"{NLB0}.gbs", gbs()), bitstream.MAX_SIZE + 1)
    with pytest.raises(BitstreamError, match="larger than 1 GiB"):
        load(tmp_path, ARRIA10, NLB0)
