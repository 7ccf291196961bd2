"""The hook's last error for each card, kept in a file because crun discards a hook's stderr."""

import contextlib
import os
from pathlib import Path

VARIABLE = "DEVICE_AGENT_HOOK_ERRORS"
MAX_CHARACTERS = 1000


def directory(runtime_dir: Path) -> Path:
    return runtime_dir / "fpga-hook"


def record(card: str, error: str) -> None:
    """In the hook: keep this error for the agent to show. An empty one ends the last."""
    if VARIABLE not in os.environ:
        return
    file = Path(os.environ[VARIABLE], card)
    with contextlib.suppress(OSError):  # the container's start must not depend on this
        if error:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_text(error[:MAX_CHARACTERS], errors="replace")
        else:
            file.unlink()


def read(runtime_dir: Path) -> list[str]:
    """Blocks."""
    errors = []
    for file in sorted(directory(runtime_dir).glob("*")):
        with contextlib.suppress(OSError):
            if error := file.read_text(errors="replace"):
                errors.append(f"the last container on {file.name} did not start: {error}")
    return errors
