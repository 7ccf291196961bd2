"""The Node annotation that overrides the configured mode.

Devices never wait for the API server, so the annotation's last value is stored. It applies from
the moment the agent starts until the Node says otherwise.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from msgspec import Struct

from agent.host.store import Store
from agent.plugins.fpga.names import PREFIX, Mode

ANNOTATION = f"{PREFIX}device-plugin-mode"

_MODES: dict[str, Mode] = {mode: mode for mode in get_args(Mode)}


class _Remembered(Struct, frozen=True):
    mode: Mode | None = None


class ModeOverride:
    def __init__(self, state_dir: Path) -> None:
        self.mode: Mode | None = None
        self.problem = ""
        """Why the annotation is ignored, if it is."""
        self._store = Store(state_dir / "fpga-mode.json", _Remembered)
        self._stored: Mode | None = None

    async def load(self) -> None:
        self.mode = self._stored = (await self._store.load() or _Remembered()).mode

    def follow(self, annotations: Mapping[str, str] | None) -> None:
        """Take up the Node's annotations; None while they are unknown. A typo changes nothing."""
        if annotations is None:
            return
        text = annotations.get(ANNOTATION, "").strip()
        if text and text not in _MODES:
            self.problem = (
                f"the Node annotation {ANNOTATION}={text[:40]!r} is ignored; "
                f"set it to one of {', '.join(_MODES)}, or remove it"
            )
        else:
            self.mode, self.problem = _MODES.get(text), ""

    async def save(self) -> None:
        """Store the mode if it has changed. Raises `StoreError`."""
        if (mode := self.mode) != self._stored:
            await self._store.save(_Remembered(mode))
            self._stored = mode
