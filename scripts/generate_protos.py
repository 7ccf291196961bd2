"""Generate agent/kubelet/api from protos/, or the same into the directory that is named."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def generate(target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    protos = sorted(path.name for path in (ROOT / "protos").glob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
    # protoc finds betterproto's plugin, and that finds ruff, on PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    subprocess.run(
        [*protoc, f"--python_betterproto_out={target}", *protos],
        cwd=ROOT / "protos",
        env=os.environ | {"PATH": path},
        check=True,
    )


if __name__ == "__main__":
    generate(Path(sys.argv[1]).absolute() if sys.argv[1:] else ROOT / "agent/kubelet/api")
