"""A short run of the soak, and its control."""

import random

import pytest

from tests.soak.faults import FAULTS
from tests.soak.rig import Rig
from tests.soak.run import Soak
from tests.support.machine import tail

# The agent takes 100 s to give up a silent watch, and an API server is slow to start.
LEFT_TO_THE_LONG_RUN = ("api-silence", "api-outage")


@pytest.fixture
def soak(cluster, disks, tmp_path_factory, show_on_failure):
    rig = Rig(cluster, disks, tmp_path_factory.mktemp("soak"), random.Random(1))
    show_on_failure(str(rig.agent.log_file), lambda: tail(rig.agent.log_file))
    try:
        soak = Soak(rig)
        soak.start()
        yield soak
    finally:
        rig.agent.close()


def test_no_fault_loses_anything(soak):
    for kind, fault in FAULTS.items():
        if fault.weight and kind not in LEFT_TO_THE_LONG_RUN:
            outcome = soak.apply(kind)
            assert not outcome.violations, str(outcome)


def test_the_same_reboot_with_the_agent_three_seconds_late_loses_pods(soak):
    outcome = soak.apply("control")
    assert outcome.lost, str(outcome)
    assert "UnexpectedAdmissionError" in outcome.violations[0]
