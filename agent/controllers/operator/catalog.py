"""Every kind that the operator can serve."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from agent.controllers.operator.kinds import dlb, fpga, gpu, idxd, npu, qat, sgx
from agent.controllers.operator.model import AnyKind

_ALL: list[AnyKind] = [dlb.DLB, idxd.DSA, fpga.FPGA, gpu.GPU, idxd.IAA, npu.NPU, qat.QAT, sgx.SGX]
KINDS = {kind.name: kind for kind in _ALL}


def select_kinds(names: Collection[str], tags: Mapping[str, str]) -> list[AnyKind]:
    """The named kinds, or all if none is named, with `tags` as their default tags."""
    return [
        replace(kind, tag=tags.get(name, kind.tag))
        for name, kind in KINDS.items()
        if name in names or not names
    ]
