"""Finds a named section in an ELF file of either width and byte order. Pure.

Only the section headers are read, and no number in them is trusted.
"""

import struct
from typing import NamedTuple

_MAGIC = b"\x7fELF"
_BYTE_ORDERS = {1: "<", 2: ">"}
# By class: the file header down to e_shoff, e_shentsize, e_shnum and e_shstrndx,
# and a section header down to sh_name, sh_offset and sh_size.
_LAYOUTS = {1: ("32xI10xHHH", "I12xII"), 2: ("40xQ10xHHH", "I20xQQ")}


class ElfError(ValueError):
    pass


class _Section(NamedTuple):
    name_offset: int
    offset: int
    size: int


def section(image: memoryview, name: str) -> memoryview:
    """Return the content of the first section with this name, without copying it."""
    sections, names_index = _read_headers(image)
    if names_index >= len(sections):
        raise ElfError("it has no table of section names")
    names = _part(image, sections[names_index].offset, sections[names_index].size)
    wanted = name.encode() + b"\0"
    for found in sections:
        if names[found.name_offset : found.name_offset + len(wanted)] == wanted:
            return _part(image, found.offset, found.size)
    raise ElfError(f"it has no section {name}")


def _read_headers(image: memoryview) -> tuple[list[_Section], int]:
    if image[: len(_MAGIC)] != _MAGIC:
        raise ElfError("it is not an ELF file")
    width, order = _part(image, len(_MAGIC), 2)
    if width not in _LAYOUTS or order not in _BYTE_ORDERS:
        raise ElfError("its ELF class or byte order is unknown")
    file_header, section_header = (
        struct.Struct(_BYTE_ORDERS[order] + layout) for layout in _LAYOUTS[width]
    )
    start, stride, count, names_index = file_header.unpack(_part(image, 0, file_header.size))
    if count and stride < section_header.size:
        raise ElfError("its section headers are too short")
    table = _part(image, start, stride * count)
    sections = [_Section(*section_header.unpack_from(table, i * stride)) for i in range(count)]
    return sections, names_index


def _part(image: memoryview, offset: int, size: int) -> memoryview:
    if offset + size > len(image):
        raise ElfError("it is cut short")
    return image[offset : offset + size]
