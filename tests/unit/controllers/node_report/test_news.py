import pytest

from agent.controllers.node_report import news

CORDONED, DRAINING, UNHEALTHY = ({("a", s): "why"} for s in ("cordoned", "draining", "unhealthy"))
GONE, GONE_AND_UNCORDONED = "gone", "gone and uncordoned"


@pytest.mark.parametrize(
    ("steps", "reasons"),
    [
        pytest.param([CORDONED, {}], ["DeviceCordoned", "DeviceUncordoned"], id="a-cordon"),
        pytest.param([CORDONED, GONE, CORDONED], ["DeviceCordoned"], id="a-repair-ends-no-cordon"),
        pytest.param(
            [CORDONED, GONE, GONE_AND_UNCORDONED],
            ["DeviceCordoned", "DeviceUncordoned"],
            id="a-gone-device-is-uncordoned",
        ),
        pytest.param(
            [DRAINING, CORDONED, DRAINING],
            ["DeviceDraining", "DeviceCordoned", "DeviceUncordoned"],
            id="a-cordon-ends-no-drain",
        ),
        pytest.param([DRAINING, UNHEALTHY], ["DeviceDraining"], id="nor-does-a-fault"),
        pytest.param([DRAINING, UNHEALTHY, {}], ["DeviceDraining", "DeviceDrained"], id="drained"),
    ],
)
def test_an_end_is_told_only_when_it_has_come(steps, reasons):
    before, told = {}, []
    for step in steps:
        shown, listed = ({}, set()) if isinstance(step, str) else (step, {"a"})
        now = news.with_hidden(before, shown, listed, stray_cordons=step == GONE)
        told += [reason for reason, _ in news.events(before, now)]
        before = now
    assert told == reasons
