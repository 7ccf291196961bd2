"""The MIG instances of the stand-in library, by the rules of an A100 40GB."""

import re
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

IN_USE, NO_ROOM = 19, 23


class RefusedError(Exception):
    """With NVML's error code."""


class Profile(NamedTuple):
    index: int
    id: int
    slices: int
    memory_mib: int
    size: int
    starts: tuple[int, ...]


PROFILES = {
    "1g.5gb": Profile(0, 19, 1, 4864, 1, tuple(range(7))),
    "2g.10gb": Profile(1, 14, 2, 9984, 2, (0, 2, 4)),
    "3g.20gb": Profile(2, 9, 3, 20096, 4, (0, 4)),
    "4g.20gb": Profile(3, 5, 4, 20096, 4, (0,)),
    "7g.40gb": Profile(4, 0, 7, 40320, 8, (0,)),
    "1g.5gb+me": Profile(7, 20, 1, 4864, 1, tuple(range(7))),
    "1g.10gb": Profile(9, 15, 1, 9984, 2, (0, 2, 4, 6)),
}


@dataclass
class FakeInstance:
    uuid: str
    profile: Profile
    start: int
    compute_slices: int
    gi: int
    ci: int = 0
    processes: dict[int, int] = field(default_factory=dict)

    def check_idle(self):
        if self.processes:
            raise RefusedError(IN_USE)

    def facts(self):
        own = {key: getattr(self, key) for key in ("uuid", "start", "compute_slices", "gi", "ci")}
        return own | {
            "profile_id": self.profile.id,
            "slices": self.profile.slices,
            "size": self.profile.size,
            "memory": self.profile.memory_mib << 20,
            "memory_used": sum(self.processes.values()),
        }


def place(gpu, name, salt):
    """Add an instance at the first place with room. `1c.7g.40gb` has a smaller compute instance."""
    part, whole = re.fullmatch(r"(?:(\d)c\.)?(.*)", name).groups()
    profile, others = PROFILES[whole], gpu.instances.values()
    taken = {each.start + n for each in others for n in range(each.profile.size)}
    free = [s for s in profile.starts if taken.isdisjoint(range(s, s + profile.size))]
    if not free or sum(each.profile.slices for each in others) + profile.slices > 7:
        raise RefusedError(NO_ROOM)
    start = free[0]
    digest = uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu.uuid} {name} {start} {salt}")
    # Its index is its place, so a wide instance leaves a gap. Its ID is unlike either.
    made = FakeInstance(f"MIG-{digest}", profile, start, int(part or profile.slices), 13 - start)
    gpu.instances[start] = made
    return made
