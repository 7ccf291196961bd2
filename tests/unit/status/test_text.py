import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.manager.report import Report
from agent.status.model import (
    ComponentStatus,
    DeviceStatus,
    HolderStatus,
    PluginStatus,
    ResourceStatus,
    Status,
)
from agent.status.text import render_status

HOLDER = HolderStatus("ml", "trainer", "uid-1", "main", 2)
DEVICE = DeviceStatus("GPU-a", "T4", "4 slices", "healthy", "", False, 4, 2, (HOLDER,))
RESOURCE = ResourceStatus("nvidia.com/gpu", "vgpu", True, "", 4, 4, 2, 2, (DEVICE,))
STATUS = Status("1.0", 7, 3725, "", (), (), (), (RESOURCE,), ())


def with_device(**changes):
    return replace(STATUS, resources=(replace(RESOURCE, devices=(replace(DEVICE, **changes),)),))


def test_a_troubled_node_says_why_on_one_screen():
    unnamed = HolderStatus("", "", "uid-2", "job", 1)
    broken = DeviceStatus("GPU-bb", "T4", "", "unhealthy", "XID 79", False, 4, 1, (unnamed,))
    status = replace(
        STATUS,
        waiting_for=("operator: the first list",),
        config_error="c.yaml:1: one\nc.yaml:2: two",
        cordons=("GPU-gone",),
        resources=(replace(RESOURCE, capacity=8, held=3, devices=(DEVICE, broken)),),
        plugins=(
            PluginStatus("fpga", False, False, ()),
            PluginStatus("vgpu", True, False, ("an override matches nothing",)),
        ),
        parts=(
            ComponentStatus("quiet", True, 0, "", None),
            ComponentStatus("http", False, 3, "port taken", None),
            ComponentStatus("sums", True, 0, "", Report(summary="on", lines=("8 - 3 = 5",))),
        ),
    )
    assert render_status(status).splitlines() == [
        "device-agent 1.0: not ready, up 1h2m, pid 7",
        "  operator: the first list",
        "  The last reload was refused, so the configuration before it holds:",
        "    c.yaml:1: one",
        "    c.yaml:2: two",
        "",
        "nvidia.com/gpu",
        "  [#######.....xxxxxxxx] 3 held, 2 free, 3 unavailable",
        "  GPU-a   healthy    2/4 held  T4, 4 slices",
        "    - ml/trainer (main): 2",
        "  GPU-bb  unhealthy  1/4 held  T4",
        "    XID 79",
        "    - pod uid-2 (job): 1",
        "",
        "Plugins",
        "  fpga  switched off",
        "  vgpu  2 devices",
        "        an override matches nothing",
        "  cordons: GPU-gone",
        "",
        "Controllers",
        "  http  down, and will be started again: port taken",
        "  sums  on",
        "        8 - 3 = 5",
    ]


@given(*[st.integers(0, 200_000)] * 3)
def test_the_bar_keeps_its_width_and_hides_no_share(held, free, unavailable):
    resource = replace(RESOURCE, held=held, free=free, capacity=held + free + unavailable)
    bar = re.search(r"\[(.*)\]", render_status(replace(STATUS, resources=(resource,))))[1]
    assert len(bar) == 20
    assert [cell in bar for cell in "#.x"] == [held > 0, free > 0, unavailable > 0]


def test_many_holders_fold_unless_all_are_asked_for():
    status = with_device(holders=tuple(replace(HOLDER, count=n) for n in range(1, 31)))
    assert "(main): 30\n" in render_status(status)
    assert "and 22 more" in render_status(status)
    assert render_status(status, every_holder=True).count("ml/trainer") == 30


@pytest.mark.parametrize("odd", ["\x1b[2J", "a\nb", "\r", "\x9b31m", "\u202e", "\udcff"])
@pytest.mark.parametrize("colour", [False, True])
def test_no_text_reaches_the_terminal_as_a_command(odd, colour):
    holders = (replace(HOLDER, pod=odd, container=odd),)
    status = with_device(name=odd, description=odd, reason=odd, holders=holders)
    lines = re.sub(r"\x1b\[\d+m", "", render_status(status, colour=colour)).split("\n")
    assert len(lines) == 7
    assert all(line.isprintable() for line in lines)


def test_colour_changes_no_text():
    coloured = render_status(STATUS, colour=True)
    assert re.sub(r"\x1b\[\d+m", "", coloured) == render_status(STATUS) != coloured


def test_a_cordon_is_not_given_as_its_own_reason():
    status = with_device(health="draining", cordoned=True, reason="cordoned")
    assert render_status(status).count("cordoned") == 1
