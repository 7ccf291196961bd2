"""Writes files so that a reader, or a crash, sees the old content or the new and never a part."""

import contextlib
import os
import threading
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, mode: int = 0o644) -> bool:
    """Replace the file by renaming, unless it is right already. Say whether it changed. Blocks."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == content and path.stat().st_mode & 0o7777 == mode:
            return False
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}.tmp")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    return True


def unwritable(directory: Path) -> str:
    """Say what keeps us from writing in the directory, or from making it."""
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"cannot be used, as {nearest} is not a directory"
    if not os.access(nearest, os.W_OK):
        return f"cannot be written, as {nearest} is read-only"
    return ""
