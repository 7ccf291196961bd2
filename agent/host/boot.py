"""Tells one boot from the next, even if `runtimeDir` was put on a disk."""

from pathlib import Path


def read_boot_id(proc: Path = Path("/proc")) -> str:
    """Empty if the kernel does not say."""
    try:
        return (proc / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
