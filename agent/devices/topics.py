"""Every topic on the bus: who publishes it, and what it means."""

from collections.abc import Mapping

from msgspec import Struct

from agent.aio.topic import Topic
from agent.devices.lists import DeviceList
from agent.devices.model import Allocation, Inventory


class Cordons(Struct, frozen=True):
    names: frozenset[str] = frozenset()
    """The devices and whole plugins that take no new pods."""
    uncordons: Mapping[str, int] = {}
    """How often each name was uncordoned. A fault ends when its device's count moves on."""


class KubeletStart(Struct, frozen=True):
    """One life of kubelet, known by its registration socket."""

    socket_id: tuple[int, int]
    at: float
    """When the socket was made, by `time.monotonic`."""


class Bus:
    def __init__(self) -> None:
        self.inventories: Topic[Mapping[str, Inventory]] = Topic({})
        """From the plugins, by name. A plugin that is down keeps its last one."""

        self.allocations: Topic[tuple[Allocation, ...]] = Topic(())
        """From `allocations`: what live pods hold, of any plugin's resources."""

        self.cordons: Topic[Cordons] = Topic(Cordons())
        """From the stored state that `cordon` and `uncordon` edit."""

        self.device_lists: Topic[Mapping[str, DeviceList]] = Topic({})
        """Derived from the three above: what kubelet is told, by resource."""

        self.kubelet: Topic[KubeletStart | None] = Topic(None)
        """From the socket watcher. None while there is no socket."""

        self.readmitting: Topic[bool] = Topic(False)
        """From `allocations`: kubelet has started but not yet taken its pods back."""

        self.resends: Topic[int] = Topic(0)
        """From `allocations`: how often kubelet's checkpoint has seemed to hold ended pods.

        Kubelet rewrites the file after each device list, so the plugin host sends one again.
        """

        self.node_annotations: Topic[Mapping[str, str] | None] = Topic(None)
        """From our Node. None until the API server has answered."""
