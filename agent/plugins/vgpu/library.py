"""Judges the file that is to be preloaded as `libvgpu.so`. Blocks."""

import contextlib
import stat
from pathlib import Path


def library_problem(library: Path) -> str:
    """A library that cannot be preloaded costs a container one warning, and all its limits."""
    try:
        mode = library.stat().st_mode
        if not stat.S_ISREG(mode):
            return f"limitLibrary {library} is not a regular file; put libvgpu.so there"
        if not mode & stat.S_IROTH:
            return f"limitLibrary {library} is not readable by every user; run chmod a+r on it"
    except OSError as error:
        return f"limitLibrary {library} cannot be read: {error.strerror}; put libvgpu.so there"
    return ""


def library_warning(library: Path) -> str:
    """Warn of a file that does not look like a library. It is served all the same."""
    with contextlib.suppress(OSError):
        if library.is_file():  # opening a FIFO would never return
            with library.open("rb") as file:
                if file.read(4) != b"\x7fELF":
                    return (
                        f"limitLibrary {library} does not look like a shared library, so "
                        "containers may run without limits; put libvgpu.so there"
                    )
    return ""
