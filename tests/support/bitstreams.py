"""Builds bitstreams. Their payload is an AFU ID, which is what the stand-in ioctl expects."""

import gzip
import json
import struct
import uuid

from agent.plugins.fpga.simulator import ARRIA10, NLB0

MAGIC = bytes.fromhex("58 65 6f 6e 46 50 47 41 b7 47 42 53 76 30 30 31")
OPENCL_AFU = "18b79ffa2ee54aa096ef4230dafacb5f"
OPENCL_HASH = "40007c0623210742000ebc58df6f5343e668b03a"


def metadata(interface_id=ARRIA10, afu_id=NLB0):
    cluster = {"name": "test", "accelerator-type-uuid": str(uuid.UUID(afu_id))}
    image = {"interface-uuid": str(uuid.UUID(interface_id)), "accelerator-clusters": [cluster]}
    return {"version": 1, "afu-image": image}


def framed(text, payload=b"payload"):
    return MAGIC + struct.pack("<I", len(text)) + text + payload


def gbs(interface_id=ARRIA10, afu_id=NLB0, payload=None):
    text = json.dumps(metadata(interface_id, afu_id)).encode()
    return framed(text, afu_id.encode() if payload is None else payload)


def elf(sections, bits=64, order="<"):
    """An ELF file of the sections (name to content) and nothing else."""
    word = "Q" if bits == 64 else "I"
    header = struct.Struct(f"{order}16sHHI3{word}I6H")
    entry = struct.Struct(f"{order}II4{word}II2{word}")
    names = "\0".join(["", *sections, ".shstrtab", ""]).encode()
    body, table = b"", bytes(entry.size)
    for name, content in {**sections, ".shstrtab": names}.items():
        where = names.index(f"\0{name}\0".encode()) + 1
        kind = 3 if name == ".shstrtab" else 1
        table += entry.pack(where, kind, 0, 0, header.size + len(body), len(content), 0, 0, 1, 0)
        body += content
    identity = b"\x7fELF" + bytes([bits // 32, 1 if order == "<" else 2, 1])
    count = len(sections) + 2
    start = header.size + len(body)
    sizes = (header.size, 0, 0, entry.size, count, count - 1)
    return header.pack(identity, 1, 0, 1, 0, 0, start, 0, *sizes) + body + table


def aocx_around(packed, **layout):
    inner = elf({".acl.gbs.gz": packed}, **layout)
    return elf({".acl.rand_hash": OPENCL_HASH.encode(), ".acl.fpga.bin": inner}, **layout)


def aocx(interface_id=ARRIA10, **layout):
    return aocx_around(gzip.compress(gbs(interface_id, OPENCL_AFU), mtime=0), **layout)


def install(directory, interface_id, name, content):
    path = directory / interface_id / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
