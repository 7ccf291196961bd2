"""CSI's node service. It turns kubelet's messages into calls of a `Publisher`, and back."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import betterproto
import structlog
from grpclib.const import Handler, Status
from grpclib.exceptions import GRPCError

from agent.devices.volumes import (
    TOPOLOGY_KEY,
    Amount,
    NoSuchVolumeError,
    Publication,
    Publisher,
    RefusedError,
    VolumeError,
)
from agent.host.mounts import shares_mounts_with
from agent.host.peer import peer_of
from agent.kubelet.api.csi import v1 as csi
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

KUBELETS_KEYS = "csi.storage.k8s.io/"
# After UNAVAILABLE, kubelet allows that the volume may be mounted, and so will unpublish it.
_STATUS = {RefusedError: Status.FAILED_PRECONDITION, NoSuchVolumeError: Status.NOT_FOUND}

_caller: ContextVar[int] = ContextVar("the process that has made the current call")


class NodeService(csi.NodeBase):
    def __init__(
        self, publisher: Publisher, node_name: Callable[[], Awaitable[str]], metrics: Metrics
    ) -> None:
        self.is_apart = False
        """Our mount namespace is neither the host's nor that of the kubelet that registered us."""
        self._publisher = publisher
        self._node_name = node_name
        self._calls = metrics.counter(
            "csi_calls_total", "Kubelet's calls about volumes.", ["method", "result"]
        )

    def __mapping__(self) -> dict[str, Handler]:
        return {
            path: handler._replace(func=self._guarded(path.rpartition("/")[2], handler))
            for path, handler in super().__mapping__().items()
        }

    async def node_get_info(self, _request: csi.NodeGetInfoRequest) -> csi.NodeGetInfoResponse:
        self.is_apart = not (shares_mounts_with(1) or shares_mounts_with(_caller.get()))
        name = await self._node_name()
        return csi.NodeGetInfoResponse(name, csi.Topology({TOPOLOGY_KEY: name}))

    async def node_get_capabilities(
        self, _request: csi.NodeGetCapabilitiesRequest
    ) -> csi.NodeGetCapabilitiesResponse:
        calls = (csi.RpcType.GET_VOLUME_STATS, csi.RpcType.EXPAND_VOLUME)
        return csi.NodeGetCapabilitiesResponse(
            [csi.NodeServiceCapability(csi.Rpc(csi.RpcType(each))) for each in calls]
        )

    async def node_publish_volume(
        self, request: csi.NodePublishVolumeRequest
    ) -> csi.NodePublishVolumeResponse:
        access, _ = betterproto.which_one_of(request.volume_capability, "access_type")
        block = _given(access, "volume_capability") == "block"
        mount = csi.MountVolume() if block else request.volume_capability.mount
        context = request.volume_context
        wanted = Publication(
            volume_id=_given(request.volume_id, "volume_id"),
            target=_path(request.target_path),
            block=block,
            fs_type=mount.fs_type,
            mount_options=tuple(mount.mount_flags),
            read_only=request.readonly,
            pod_uid=context.get(f"{KUBELETS_KEYS}pod.uid", ""),
            attributes={k: v for k, v in context.items() if not k.startswith(KUBELETS_KEYS)},
            kubelet_pid=_caller.get(),
        )
        await self._publisher.publish(wanted)
        return csi.NodePublishVolumeResponse()

    async def node_unpublish_volume(
        self, request: csi.NodeUnpublishVolumeRequest
    ) -> csi.NodeUnpublishVolumeResponse:
        volume_id = _given(request.volume_id, "volume_id")
        await self._publisher.unpublish(volume_id, _path(request.target_path))
        return csi.NodeUnpublishVolumeResponse()

    async def node_get_volume_stats(
        self, request: csi.NodeGetVolumeStatsRequest
    ) -> csi.NodeGetVolumeStatsResponse:
        usage = await self._publisher.usage(_path(request.volume_path))
        amounts = {csi.VolumeUsageUnit.BYTES: usage.space, csi.VolumeUsageUnit.INODES: usage.inodes}
        return csi.NodeGetVolumeStatsResponse(
            [_usage(amount, unit) for unit, amount in amounts.items() if amount]
        )

    async def node_expand_volume(
        self, request: csi.NodeExpandVolumeRequest
    ) -> csi.NodeExpandVolumeResponse:
        size = await self._publisher.expand(
            _given(request.volume_id, "volume_id"),
            _path(request.volume_path),
            request.capacity_range.required_bytes,
        )
        return csi.NodeExpandVolumeResponse(size)

    def _guarded(self, method: str, handler: Handler) -> Callable[[Any], Awaitable[None]]:
        """Note who calls, count the call, and pass a failure on with its reason."""

        async def handle(stream: Any) -> None:
            # grpclib has no public way to a connection's socket.
            _caller.set(peer_of(stream.peer._transport.get_extra_info("socket")).pid)
            result = "failed"
            try:
                await handler.func(stream)
                result = "succeeded"
            except VolumeError as error:
                log.warning("volume call failed", method=method, error=str(error))
                raise GRPCError(_STATUS.get(type(error), Status.UNAVAILABLE), str(error)) from None
            finally:
                self._calls.labels(method, result).inc()

        return handle


def _given(value: str, field: str) -> str:
    if not value:
        raise GRPCError(Status.INVALID_ARGUMENT, f"the request has no {field}")
    return value


def _path(text: str) -> Path:
    if not text.startswith("/") or "\0" in text:
        raise GRPCError(Status.INVALID_ARGUMENT, f"{text[:200]!r} is not an absolute path")
    return Path(text)


def _usage(amount: Amount, unit: int) -> csi.VolumeUsage:
    return csi.VolumeUsage(amount.available, amount.total, amount.used, csi.VolumeUsageUnit(unit))
