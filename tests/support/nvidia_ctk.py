"""Stands in for `nvidia-ctk cdi generate`, which needs a real driver's files and device nodes.

Like the real one, it asks NVML for the GPUs and instances, and names the driver's library by its
versioned path. Each device sets FROM_THE_SPEC to its UUID.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path


class StandInToolkit:
    """Put `directory` on the PATH of a process that has the stand-in NVML's environment."""

    def __init__(self, nvml):
        self.directory = nvml.directory / "toolkit"
        self.directory.mkdir()
        (self.directory / "libcuda.so.1").touch()
        program = self.directory / "nvidia-ctk"
        command = f"{sys.executable} -P {__file__} {self.directory}"
        program.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={nvml.directory} exec {command} "$@"\n')
        program.chmod(0o755)
        self.fail("")

    def fail(self, message):
        (self.directory / "failure").write_text(message)

    def runs(self):
        return (self.directory / "runs").stat().st_size

    def upgrade_driver(self):
        return (self.directory / "libcuda.so.1").rename(self.directory / "libcuda.so.2")


def uuids():
    import pynvml

    pynvml.nvmlInit()
    for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        instances = []
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            with contextlib.suppress(pynvml.NVMLError_NotFound):
                instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index))
        yield from map(pynvml.nvmlDeviceGetUUID, instances or [gpu])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("command", nargs=2, choices=["cdi", "generate"])
    parser.add_argument("--device-name-strategy", choices=["uuid"], required=True)
    parser.add_argument("--format", choices=["json"], required=True)
    for option in ("--vendor", "--class", "--output"):
        parser.add_argument(option, required=True)
    given = parser.parse_args()
    with (given.directory / "runs").open("a") as runs:
        runs.write(".")
    if failure := (given.directory / "failure").read_text():
        sys.exit(failure)
    (library,) = map(str, given.directory.glob("libcuda.so.*"))
    spec = {
        "cdiVersion": "0.5.0",
        "kind": f"{given.vendor}/{vars(given)['class']}",
        "devices": [
            {"name": uuid, "containerEdits": {"env": [f"FROM_THE_SPEC={uuid}"]}} for uuid in uuids()
        ],
        "containerEdits": {
            "mounts": [{"hostPath": library, "containerPath": "/libcuda.so", "options": ["bind"]}]
        },
    }
    Path(given.output).write_text(json.dumps(spec))


if __name__ == "__main__":
    main()
