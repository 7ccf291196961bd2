"""Reads bitstreams: `.gbs`, and OpenCL's `.aocx`, which has a gzipped `.gbs` inside.

Whatever a file holds, the result is a `Bitstream` or a `BitstreamError`.
"""

import gzip
import io
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError
from agent.plugins.fpga import elf
from agent.plugins.fpga.names import is_uuid, normalise

MAGIC = b"XeonFPGA\xb7GBSv001"
MAX_METADATA = 8191  # what OPAE's own loader accepts
MAX_SIZE = 2**30  # real ones are below 200 MiB

_HEADER = struct.Struct(f"<{len(MAGIC)}sI")
_CHUNK = 2**20


class BitstreamError(AgentError):
    pass


class Bitstream(NamedTuple):
    interface_id: str
    afu_id: str
    payload: memoryview


def load(directory: Path, interface_id: str, afu_id: str) -> Bitstream:
    """Read the file installed for this function, and check that it is what its name says."""
    gbs, aocx = (directory / interface_id / f"{afu_id}{suffix}" for suffix in (".gbs", ".aocx"))
    for path, parse in ((gbs, parse_gbs), (aocx, parse_aocx)):
        try:
            found = parse(_map(path))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise BitstreamError(f"cannot read {path}: {error.strerror}") from None
        except BitstreamError as error:
            raise BitstreamError(f"{path} is broken: {error}; install a good copy") from None
        if found.interface_id != interface_id:
            raise BitstreamError(
                f"{path} is built for interface {found.interface_id}; install one for this card"
            )
        # An .aocx is named for a hash of its kernels, and not for the AFU that they all share.
        if path == gbs and found.afu_id != afu_id:
            raise BitstreamError(f"{path} holds function {found.afu_id}; rename or replace it")
        return found
    raise BitstreamError(f"there is no {gbs} or .aocx; install the bitstream on this node")


def parse_gbs(image: memoryview) -> Bitstream:
    if image[: len(MAGIC)] != MAGIC:
        raise BitstreamError("it does not start like a .gbs file")
    if len(image) < _HEADER.size:
        raise BitstreamError("it ends in its header")
    _, length = _HEADER.unpack_from(image)
    if not 1 <= length <= MAX_METADATA:
        raise BitstreamError(f"its metadata claims {length} bytes, and not 1 to {MAX_METADATA}")
    end = _HEADER.size + length
    if len(image) <= end:
        raise BitstreamError("it ends before its payload")
    return Bitstream(*_read_ids(bytes(image[_HEADER.size : end])), payload=image[end:])


def parse_aocx(image: memoryview) -> Bitstream:
    inner = _section(image, ".acl.fpga.bin", "")
    packed = bytes(_section(inner, ".acl.gbs.gz", "in .acl.fpga.bin, "))
    # Measuring first costs a second pass, but a gzip bomb is refused without being held.
    unpacked = bytearray(sum(len(chunk) for chunk in _unpack(packed)))
    filled = 0
    for chunk in _unpack(packed):
        unpacked[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    try:
        return parse_gbs(memoryview(unpacked))
    except BitstreamError as error:
        raise BitstreamError(f"in .acl.gbs.gz, {error}") from None


def _read_ids(metadata: bytes) -> tuple[str, str]:
    try:
        document = json.loads(metadata.rstrip(b"\0").decode(errors="replace"))
    except (ValueError, RecursionError):
        raise BitstreamError("its metadata is not JSON") from None
    image = _member(document, "afu-image")
    clusters = _member(image, "accelerator-clusters")
    if not isinstance(clusters, list) or len(clusters) != 1:
        raise BitstreamError("its accelerator-clusters is not a list with exactly one entry")
    return _uuid(image, "interface-uuid"), _uuid(clusters[0], "accelerator-type-uuid")


def _member(parent: object, key: str) -> object:
    if not isinstance(parent, dict) or key not in parent:
        raise BitstreamError(f"its metadata has no {key}")
    return parent[key]


def _uuid(parent: object, key: str) -> str:
    value = _member(parent, key)
    if not isinstance(value, str) or not is_uuid(normalise(value)):
        raise BitstreamError(f"its {key} is not a UUID")
    return normalise(value)


def _section(image: memoryview, name: str, where: str) -> memoryview:
    try:
        return elf.section(image, name)
    except elf.ElfError as error:
        raise BitstreamError(f"{where}{error}") from None


def _unpack(packed: bytes) -> Iterator[bytes]:
    try:
        with gzip.open(io.BytesIO(packed)) as stream:
            while chunk := stream.read(_CHUNK):
                if stream.tell() > MAX_SIZE:
                    raise BitstreamError("its .acl.gbs.gz expands past 1 GiB")
                yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise BitstreamError(f"its .acl.gbs.gz cannot be unpacked ({error})") from None


def _map(path: Path) -> memoryview:
    """Only the pages that are looked at are read, so a wrong file costs nothing."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hold us up
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BitstreamError("it is not a regular file")
        if not status.st_size:
            raise BitstreamError("it is empty")
        if status.st_size > MAX_SIZE:
            raise BitstreamError("it is larger than 1 GiB")
        # Copy-on-write, because ctypes gives the address of writable memory only.
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    finally:
        os.close(descriptor)
