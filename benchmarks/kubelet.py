"""Kubelet's side of the plugin API on grpcio and protobuf, which share no code with the agent."""

import functools
import queue
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc

from tests.support.needs import ROOT

PATIENCE_SECONDS = 40


@functools.cache
def messages() -> Any:
    """Every message of protos/, by its bare name."""
    with tempfile.NamedTemporaryFile() as compiled:
        protos = ["deviceplugin.proto", "podresources.proto"]
        protoc.main(["protoc", f"-I{ROOT}/protos", f"-o{compiled.name}", *protos])
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read()).file
    classes = message_factory.GetMessages(files)
    return SimpleNamespace(**{name.partition(".")[2]: kind for name, kind in classes.items()})


def serve(socket: Path, service: str, method: str, handler: Any) -> grpc.Server:
    """Serve one unary method, whose handler takes and returns bytes."""
    methods = {method: grpc.unary_unary_rpc_method_handler(lambda request, _: handler(request))}
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(service, methods)]
    )
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


class Connection:
    """To one registered plugin. Lists are timed as they arrive and decoded only on demand."""

    def __init__(self, socket: Path) -> None:
        self.registered_at = time.perf_counter()
        options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(f"unix:{socket}", options)
        self._lists: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        self.method("GetDevicePluginOptions")(b"")
        threading.Thread(target=self._listen, daemon=True).start()

    def method(self, name: str) -> Any:
        return self._channel.unary_unary(f"/v1beta1.DevicePlugin/{name}")

    def next_list(self) -> tuple[float, dict[str, bool]]:
        """Return when it came, and whether each ID is Healthy."""
        at, encoded = self._lists.get(timeout=PATIENCE_SECONDS)
        devices = messages().ListAndWatchResponse.FromString(encoded).devices
        return at, {device.id: device.health == "Healthy" for device in devices}

    @property
    def unread_lists(self) -> int:
        return self._lists.qsize()

    def close(self) -> None:
        self._channel.close()

    def _listen(self) -> None:
        try:
            for encoded in self._channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                self._lists.put((time.perf_counter(), encoded))
        except grpc.RpcError:
            return


class Kubelet:
    """One life of kubelet. As the real one does, it first deletes every socket."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._connections: dict[str, Connection] = {}
        self._registered = threading.Condition()
        messages()
        for path in directory.iterdir():
            if path.is_socket():
                path.unlink(missing_ok=True)
        self.started_at = time.perf_counter()
        socket = directory / "kubelet.sock"
        self._server = serve(socket, "v1beta1.Registration", "Register", self._register)

    def plugin(self, resource: str) -> Connection:
        with self._registered:
            self._registered.wait_for(lambda: resource in self._connections, PATIENCE_SECONDS)
            return self._connections[resource]

    def close(self) -> None:
        self._server.stop(1).wait()
        for connection in list(self._connections.values()):  # a late Register may add one
            connection.close()

    def _register(self, encoded: bytes) -> bytes:
        request = messages().RegisterRequest.FromString(encoded)
        connection = Connection(self._directory / request.endpoint)
        with self._registered:
            self._connections[request.resource_name] = connection
            self._registered.notify_all()
        return b""


def time_calls(call: Any, request: Any, count: int) -> list[float]:
    """Return the sorted milliseconds of `count` calls, after a few to warm up."""
    encoded, samples = request.SerializeToString(), []
    for _ in range(count + count // 20):
        began = time.perf_counter()
        call(encoded)
        samples.append((time.perf_counter() - began) * 1000)
    return sorted(samples[-count:])


def allocation(device_id: str) -> Any:
    return messages().AllocateRequest(container_requests=[{"devices_ids": [device_id]}])


def percentile(ordered: list[float], percent: int) -> float:
    return ordered[len(ordered) * percent // 100]
