"""Tells the scheduler what a node has free, as one CSIStorageCapacity for each class."""

from agent.controllers.volumes import classes
from agent.controllers.volumes.inputs import Inputs
from agent.controllers.volumes.memory import NodeMemory
from agent.controllers.volumes.orders import NodeReport, Orders
from agent.controllers.volumes.records import Node
from agent.controllers.volumes.writer import Writer


def room_on(report: NodeReport, orders: Orders, memory: NodeMemory) -> dict[str, int]:
    """Return the bytes to publish, by pool."""
    if any(order.silent and key not in report.answers for key, order in orders.items()):
        return dict.fromkeys(report.free, 0)
    room = {pool: max(0, free) for pool, free in report.free.items()}
    for pool, (ceiling, until) in list(memory.ceilings.items()):
        if pool not in room or memory.has_come(until):
            del memory.ceilings[pool]
        else:
            room[pool] = min(room[pool], ceiling)
    return room


async def publish(node: Node, room: dict[str, int], inputs: Inputs, writer: Writer) -> None:
    wanted = {
        each.metadata.name: room[pool]
        for each in inputs.our_classes()
        if (pool := classes.pool_of(each)) in room and not classes.class_problem(each)
    }
    for capacity in inputs.capacities_on[node.metadata.name]:
        size = wanted.pop(capacity.storage_class_name, None)
        if size is None:
            await writer.delete_capacity(capacity)
        elif size != capacity.size:
            await writer.resize_capacity(capacity, size)
    for storage_class, size in wanted.items():
        await writer.create_capacity(node, storage_class, size)
