"""A short run of the soak, and one of its controls. `make soak` has the rest of both."""

import contextlib
import random

import pytest

from tests.soak.rig import Rig
from tests.soak.run import Soak
from tests.support import volumes
from tests.support.machine import tail
from tests.support.needs import need_programs

BRIEF_FAULTS = (
    *("reboot", "kubelet-restart", "agent-kill", "agent-stop", "bad-file", "second-agent"),
    *("idle-connections", "damaged-state", "reload", "reload-split", "api-pause"),
    *("rotated-credentials", "deleted-socket", "deleted-directory", "corrupt-checkpoint"),
    *("hung-lvm", "hung-nvml", "passing-xid", "missing-library", "late-driver", "full-state-disk"),
    *("both-restart", "cut-making", "memory-pressure", "passing-instance"),
)

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def soak(cluster, disks, tmp_path_factory, show_on_failure):
    need_programs(*volumes.PROGRAMS)
    directory = tmp_path_factory.mktemp("soak")
    with contextlib.closing(Rig(cluster, disks, directory, random.Random(1))) as rig:
        show_on_failure(str(rig.agent.log_file), lambda: tail(rig.agent.log_file))
        rig.workload.plain = True  # The residents still have volumes, a claim and an instance.
        soak = Soak(rig)
        soak.start()
        yield soak


def test_no_fault_loses_anything_but_a_reboot_with_the_agent_three_seconds_late(soak, monkeypatch):
    monkeypatch.setattr("tests.soak.run.REBOOTS_OF_A_RESIDENT", 3)
    variants = []
    for kind in BRIEF_FAULTS:
        outcome = soak.apply(kind)
        print(outcome)
        assert not outcome.violations, str(outcome)
        variants.append(outcome.variant)
    assert sum("new residents" in each for each in variants) == 1

    outcome = soak.apply("late-agent")
    assert outcome.lost, str(outcome)
    assert "UnexpectedAdmissionError" in outcome.violations[0]
