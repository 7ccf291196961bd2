import pytest

from tests.support import dra
from tests.support.cluster.control_plane import has_dra
from tests.support.nvml import StandInNvml, write_limit_library

# Each of the two kinds of Kubernetes has tests of its own.
collect_ignore_glob = ["test_before_dra.py"] if has_dra() else ["test_[!b]*.py"]


@pytest.fixture
def limits(tmp_path):
    """The setting that makes GPUs shareable."""
    return {"limitLibrary": write_limit_library(tmp_path / "libvgpu.so")}


@pytest.fixture
def serve(cluster, make_agent, tmp_path):
    """Start an agent that serves these GPUs through DRA on the real node."""

    def start(gpus, **settings):
        nvml = gpus if isinstance(gpus, StandInNvml) else StandInNvml(tmp_path / "nvml", gpus)
        agent = make_agent(dra.vgpu(**{"frontEnd": "dra"} | settings), env=nvml.env)
        agent.start()
        dra.apply_classes(cluster, agent)
        return nvml, agent

    return start
