"""The script for real GPUs must agree with a matching nvidia-smi, and notice one that differs."""

import os
import subprocess
import sys

import pytest

from tests.support.needs import ROOT
from tests.support.nvml import StandInNvml


@pytest.mark.parametrize(
    ("memory_mib", "status", "verdict"),
    [(16384, 0, "everything agrees"), (15360, 1, "memory.total: 16384.0, not 15360")],
)
def test_the_script_compares_with_nvidia_smi(tmp_path, memory_mib, status, verdict):
    nvml = StandInNvml(tmp_path, 1)
    row = f"{nvml.uuids[0]}, Tesla T4, 00000000:1A:00.0, [N/A], {memory_mib}, 0, 0, 41, [N/A]"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{row}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    done = subprocess.run(
        [sys.executable, ROOT / "scripts/check_real_gpu.py"],
        env=os.environ | nvml.env | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert (done.returncode, done.stderr) == (status, "")
    assert verdict in done.stdout
