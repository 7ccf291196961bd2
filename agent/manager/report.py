"""How a component explains itself to `status` and `/readyz`.

Any component may have a method `report() -> Report`. It is called at any time, so it
answers from memory.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Report(Struct, frozen=True, kw_only=True, rename="camel"):
    summary: str = ""
    """One line: what the component is doing."""
    waiting_for: str = ""
    """What keeps the agent from being ready, if anything ("the first list of pods")."""
    warnings: tuple[str, ...] = ()
    """What an operator should fix, each with its remedy."""
    lines: tuple[str, ...] = ()
    """Detail that `status` prints as it stands, such as a sum."""
    details: Mapping[str, Any] = {}
    """The same detail as data, for `status -o json`."""
