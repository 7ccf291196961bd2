"""Real parts for tests: Kubernetes, lvm2, systemd, Prometheus, and the agent among them.

A cluster is started once for each test process, and reset between the tests that use it.
"""

import contextlib

import pytest

from tests.support.agent import Agent
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.node import Cluster
from tests.support.lvm import Disks
from tests.support.machine import Machine, tail
from tests.support.needs import need_programs, need_root
from tests.support.prometheus import Prometheus
from tests.support.systemd import Systemd

REPORTS = pytest.StashKey[dict]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown":
        for title, read in item.stash.get(REPORTS, {}).items():
            with contextlib.suppress(AssertionError, OSError):
                report.sections.append((title, read()))
    return report


@pytest.fixture
def show_on_failure(request):
    """Call it with a title and a function, whose text is shown if the test fails."""
    return request.node.stash.setdefault(REPORTS, {}).__setitem__


def _shared(cluster):
    """Yield a function that returns ``cluster`` as new each time."""
    used = False

    def fresh():
        nonlocal used
        if used:
            cluster.reset()
        used = True
        return cluster

    try:
        cluster.up()
        yield fresh
    finally:
        cluster.down()


@pytest.fixture(scope="session")
def _fresh_cluster(tmp_path_factory):
    need_root()
    need_programs(*Cluster.PROGRAMS)
    yield from _shared(Cluster(tmp_path_factory.mktemp("cluster")))


@pytest.fixture(scope="session")
def _fresh_api(tmp_path_factory):
    need_programs(*ControlPlane.PROGRAMS)
    yield from _shared(ControlPlane(tmp_path_factory.mktemp("api")))


@pytest.fixture
def cluster(_fresh_cluster, show_on_failure):
    """A cluster whose one node is ready and has never run a pod."""
    cluster = _fresh_cluster()
    show_on_failure(
        f"cluster (logs in {cluster.directory})",
        lambda: cluster.kubectl("get", "pods,events", "-A", "--request-timeout=5s").stdout,
    )
    return cluster


@pytest.fixture
def api(_fresh_api):
    """An API server with no objects of any test, and no kubelet, scheduler or controllers."""
    return _fresh_api()


@pytest.fixture
def machine(request):
    """Where this test's programs run: on the node if it has a ``cluster``, else here."""
    if "cluster" in request.fixturenames:
        yield request.getfixturevalue("cluster").machine
    else:
        with contextlib.closing(Machine()) as here:
            yield here


@pytest.fixture
def make_agent(request, machine, tmp_path_factory, show_on_failure):
    """Make an Agent from ``config``, ``env`` and ``command``, without starting it.

    Beside an ``api`` it is the node's kubelet user, unless ``config`` names a kubeconfig.
    """
    with contextlib.ExitStack() as agents:

        def make(config=None, env=None, **options):
            if "api" in request.fixturenames:
                config = {
                    "kubeconfig": request.getfixturevalue("api").node_kubeconfig(),
                    "nodeName": ControlPlane.node_name,
                    **(config or {}),
                }
            agent = Agent(machine, tmp_path_factory.mktemp("agent"), config, env, **options)
            agents.callback(agent.close)
            show_on_failure(str(agent.log_file), lambda: tail(agent.log_file))
            return agent

        yield make


@pytest.fixture
def start_agent(make_agent):
    """As ``make_agent``, then start it and wait for READY=1."""
    return lambda *arguments, **options: make_agent(*arguments, **options).start()


@pytest.fixture
def disks(tmp_path_factory):
    need_root()
    need_programs("lvm", "losetup")
    with contextlib.closing(Disks(tmp_path_factory.mktemp("lvm"))) as disks:
        yield disks


@pytest.fixture
def systemd(tmp_path_factory, show_on_failure):
    need_root()
    need_programs(*Systemd.PROGRAMS)
    with contextlib.closing(Systemd(tmp_path_factory.mktemp("systemd"))) as systemd:
        systemd.wait_booted()
        show_on_failure("journal", lambda: systemd.journal("--lines=80"))
        yield systemd


@pytest.fixture
def start_prometheus(machine, tmp_path_factory):
    """Start a Prometheus that scrapes the given Agents, and evaluates ``rule_files``."""
    with contextlib.ExitStack() as servers:

        def start(*agents, rule_files=()):
            targets = [agent.address for agent in agents]
            server = Prometheus(machine, tmp_path_factory.mktemp("prometheus"), targets, rule_files)
            servers.callback(server.close)
            return server

        yield start
