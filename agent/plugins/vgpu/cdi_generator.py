"""Has NVIDIA's toolkit generate our CDI spec, at start and after each change of driver or MIG.

The spec has a kind of its own, because a name that two specs define resolves to neither.
"""

import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from agent.aio.backoff import Backoff
from agent.aio.topic import Wakeup
from agent.errors import AgentError
from agent.host.files import write_atomically
from agent.plugins.vgpu.calls import calls
from agent.plugins.vgpu.edits import OWN_CDI_KIND
from agent.plugins.vgpu.hardware import Gpu

SPEC_NAME = "device-agent-vgpu.json"
TOOLKIT_SECONDS = 120.0  # it opens every GPU, and a cold one takes seconds


class CdiGenerator:
    """Awaits `generated` after each attempt, once `problem` and the file are up to date."""

    def __init__(self, cdi_dir: Path, generated: Callable[[], Awaitable[None]]) -> None:
        self.problem = ""
        self._spec = cdi_dir / SPEC_NAME
        self._generated = generated
        self._wanted: dict[str, object] = {}
        self._covered: dict[str, object] | None = None
        self._spoilt = False
        self._due = Wakeup()

    def follow(self, gpus: Iterable[Gpu], *, spoilt: bool) -> None:
        """Take in the GPUs and instances that answer, and whether the file is gone or stale."""
        wanted: dict[str, object] = {
            gpu.uuid: (gpu.driver, gpu.minor, gpu.mig, gpu.instance) for gpu in gpus
        }
        if (wanted, spoilt) != (self._wanted, self._spoilt):
            self._wanted, self._spoilt = wanted, spoilt
            self._due.set()

    def is_outdated(self, uuid: str) -> bool:
        """Until the first attempt, a file from before the agent's restart is trusted."""
        return self._covered is not None and self._covered.get(uuid) != self._wanted.get(uuid)

    async def run(self) -> NoReturn:
        backoff = Backoff(1, 60, calm=120)
        while True:
            await self._due.wait(backoff.next() if self.problem or self._spoilt else None)
            wanted = self._wanted
            if not wanted:
                continue
            # A GPU that has gone is no reason to ask: the toolkit may fail or hang on it.
            if self._spoilt or self._covered is None or any(map(self.is_outdated, wanted)):
                await self._generate(wanted)
            elif self.problem:
                self.problem = ""
            else:
                continue
            await self._generated()

    async def _generate(self, wanted: dict[str, object]) -> None:
        try:
            run = partial(_run_toolkit, self._spec)
            await calls().call("vgpu-cdi", run, deadline=TOOLKIT_SECONDS + 1)
            self._covered, self.problem = wanted, ""
        except (AgentError, OSError) as error:
            cause = str(error) or "it does not end"
            self.problem = f"`nvidia-ctk cdi generate` failed, and is tried again: {cause}"


def _run_toolkit(spec: Path) -> None:
    vendor, _, kind = OWN_CDI_KIND.partition("/")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, spec.name)
        options = f"--vendor={vendor}", f"--class={kind}", "--device-name-strategy=uuid"
        try:
            subprocess.run(
                ["nvidia-ctk", "cdi", "generate", *options, "--format=json", f"--output={draft}"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TOOLKIT_SECONDS,
                check=True,
            )
        except FileNotFoundError:
            raise AgentError("it is not on the PATH; install NVIDIA's container toolkit") from None
        except subprocess.TimeoutExpired:
            raise AgentError(f"it took over {TOOLKIT_SECONDS:g} s") from None
        except subprocess.CalledProcessError as error:
            raise AgentError(error.stderr.strip().rpartition("\n")[2] or str(error)) from None
        write_atomically(spec, draft.read_bytes())
