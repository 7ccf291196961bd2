import json
from datetime import UTC, datetime

import msgspec
import pytest

from agent.fleet.nodes import FleetNode
from agent.fleet.survey import rows_of
from agent.fleet.text import render_fleet

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
GPUS = {"name": "a.b/gpu", "total": 8, "held": 3, "free": 5, "listed": 8}


def rows(*resources, allocatable="8", status="True", beat="11:55", ready="True", summary=None):
    summary = summary or json.dumps({"version": "0.2.0", "resources": resources})
    ours = {"type": "DevicesHealthy", "status": status}
    node = {
        "metadata": {"name": "n", "annotations": {"device-agent/summary": summary}},
        "status": {
            "allocatable": {"a.b/gpu": allocatable},
            "conditions": [
                {"type": "Ready", "status": ready},
                ours | {"lastHeartbeatTime": f"2030-01-01T{beat}:00Z"},
            ],
        },
    }
    return rows_of(msgspec.convert(node, FleetNode), NOW)


@pytest.mark.parametrize(
    ("state", "why"),
    [
        ({"status": "Unknown"}, "the agent was stopped"),
        ({"ready": "Unknown"}, "the node does not report"),
        ({"beat": "11:48"}, "no word from the agent since 2030-01-01 11:48 UTC"),
        ({"allocatable": "0"}, "kubelet has lost the agent's device lists"),
    ],
)
def test_a_silent_agent_is_told_from_a_live_one(state, why):
    (live,), (silent,) = rows(GPUS), rows(GPUS, **state)
    assert (live.silent, live.problem, live.free, live.why) == (False, False, 5, ())
    assert (silent.silent, silent.problem, silent.free, silent.why) == (True, True, 0, (why,))


@pytest.mark.parametrize(
    ("changes", "state", "is_problem"),
    [
        pytest.param({}, "withheld", False, id="a-reserve-is-normal"),
        pytest.param({"held": 0, "free": 0, "listed": 0}, "withheld", True, id="nothing-is-left"),
        pytest.param({}, "draining", True, id="draining"),
        pytest.param({"cordoned": 8, "listed": 0}, "cordoned", True, id="cordoned-is-not-silent"),
    ],
)
def test_what_counts_as_a_problem(changes, state, is_problem):
    resource = GPUS | changes | {"why": [{"device": "d", "state": state, "reason": "r"}]}
    (row,) = rows(resource, allocatable=str(resource["listed"]))
    assert (row.problem, row.silent, row.why) == (is_problem, False, (f"d {state}: r",))


@pytest.mark.parametrize("summary", ["{", "[" * 100_000, '{"version": 1}'], ids=len)
def test_an_unreadable_summary_spoils_only_its_own_line(summary):
    (row,) = rows(summary=summary)
    assert (row.resource, row.version, row.silent) == ("", "", False)


def test_a_node_without_an_agent_has_no_line():
    assert rows_of(msgspec.convert({"metadata": {"name": "n"}}, FleetNode), NOW) == []


def test_text_from_the_node_cannot_steer_the_terminal():
    why = [{"device": "d", "state": "cordoned", "reason": "fan\x1b[2J\nforged line"}]
    assert render_fleet(rows(GPUS | {"why": why}), colour=False).splitlines() == [
        "NODE  RESOURCE  TOTAL  HELD  FREE  UNHEALTHY  CORDONED  AGENT  WHY",
        "n     a.b/gpu   8      3     5     0          0         0.2.0  "
        "d cordoned: fan\\x1b[2J\\nforged line",
    ]
