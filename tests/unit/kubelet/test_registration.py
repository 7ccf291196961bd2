"""A driver's place in kubelet's plugin registry, seen from kubelet's side."""

import asyncio
import contextlib
import shutil

import pytest
from grpclib.client import Channel

from agent.kubelet import registration
from agent.kubelet.api import pluginregistration as api
from agent.kubelet.api import v1
from agent.kubelet.registration import Registration
from agent.kubelet.sockets import CALL_FAILURES, socket_id
from tests.support.wait import eventually

INFO = api.PluginInfo(type="ToyPlugin", name="toy.example.com", supported_versions=["1"])


class Lister(v1.PodResourcesListerBase):
    async def list(self, _request):
        return v1.ListPodResourcesResponse([v1.PodResources(name="served")])


@pytest.fixture
async def driver(short_path, metrics, monkeypatch):
    monkeypatch.setattr(registration, "RETRY_SECONDS", (0.01, 0.01))
    driver = Registration(short_path / "kubelet", INFO, [Lister()], metrics)
    running = asyncio.create_task(driver.run())
    await eventually(driver.socket.exists)
    yield driver
    running.cancel()
    await asyncio.wait([running])
    assert not driver.socket.exists()


async def notify(driver, **status):
    async with Channel(path=str(driver.socket)) as channel:
        await api.RegistrationStub(channel).notify_registration_status(
            api.RegistrationStatus(**status)
        )


async def test_one_socket_serves_the_registration_and_the_driver(driver):
    assert driver.socket.parts[-2:] == ("plugins_registry", "toy.example.com.sock")
    async with Channel(path=str(driver.socket)) as channel:
        assert await api.RegistrationStub(channel).get_info(api.InfoRequest()) == INFO
        listed = await v1.PodResourcesListerStub(channel).list(v1.ListPodResourcesRequest())
    assert listed.pod_resources[0].name == "served"
    assert driver.problem
    await notify(driver, plugin_registered=True)
    assert not driver.problem


async def test_a_failed_registration_gets_a_new_socket(driver):
    first = socket_id(driver.socket)
    with contextlib.suppress(*CALL_FAILURES):
        await notify(driver, error="no API server")
    await eventually(lambda: socket_id(driver.socket) not in (None, first))
    assert driver.problem == "no API server"
    await notify(driver, plugin_registered=True)
    assert not driver.problem


async def test_a_registry_that_was_removed_is_made_again(driver):
    shutil.rmtree(driver.socket.parent)
    await eventually(driver.socket.exists)
    await notify(driver, plugin_registered=True)
    assert not driver.problem
