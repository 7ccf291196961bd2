"""What a test does when something that it needs is absent: fail in CI, skip elsewhere."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def in_ci():
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def missing(reason):
    """End the current test. A skip in CI would let a whole suite go quietly unrun."""
    if in_ci():
        pytest.fail(f"{reason}, and CI must not skip tests", pytrace=False)
    pytest.skip(reason)


def tool_path():
    """Return PATH with what ``make test`` installs in front, and the system's own places behind."""
    system = ["/usr/sbin", "/sbin", "/usr/lib/cni", "/opt/cni/bin"]
    return os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"], *system])


def find_program(name):
    return shutil.which(name, path=tool_path())


def need_programs(*names):
    absent = [name for name in names if not find_program(name)]
    if absent:
        missing(f"needs {', '.join(absent)}; `make tools` installs that as root on Debian")


def need_root():
    if os.geteuid() != 0:
        missing("needs root")
