import pytest

from tests.node.volumes.rig import Node
from tests.support import volumes
from tests.support.agent import merged
from tests.support.needs import need_programs


@pytest.fixture
def group(disks, machine):
    """A pool of 2044 MiB. Name it before any fixture that starts an agent on it."""
    need_programs(*volumes.PROGRAMS)
    group = volumes.VolumeGroup(disks)
    yield group
    group.close(machine)


@pytest.fixture
def leader(request, make_agent):
    """An agent for claims that has not been started, on the test's ``cluster`` or ``api``."""
    api = request.getfixturevalue("cluster" if "cluster" in request.fixturenames else "api")
    return volumes.make_leader(api, make_agent)


@pytest.fixture
def node(api, group, make_agent, tmp_path):
    """A node whose agent has not been started."""
    plugins = {"vgpu": {"enabled": False}, "fpga": {"enabled": False}}
    agent = make_agent(merged(group.config(), {"plugins": plugins}), group.env)
    return Node(api, group, agent, tmp_path)
