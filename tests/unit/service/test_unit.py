from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import DEFAULT_CONFIG
from agent.errors import AgentError
from agent.service import unit

SHIPPED = unit.shipped_unit()
names = st.text("ab %$\"'\\;#{}é=", min_size=1, max_size=8)


def render(command="/opt/agent/bin/device-agent", config=DEFAULT_CONFIG):
    return unit.render_unit(SHIPPED, Path(command), Path(config), "1.0-abc")


def test_only_the_commands_and_the_build_differ_from_the_shipped_unit():
    new = [line for line in render(config="/etc/a.yaml").splitlines() if line not in SHIPPED]
    assert [line for line in new if line[0] != "#"] == [
        "ExecStart=/opt/agent/bin/device-agent run --config /etc/a.yaml",
        "Environment=DEVICE_AGENT_BUILD=1.0-abc",
        "ExecReload=/opt/agent/bin/device-agent config --quiet --config /etc/a.yaml",
    ]


def test_the_default_file_is_not_named_so_that_it_may_be_absent():
    assert "--config" not in render()
    assert unit.config_file_of(render()) == DEFAULT_CONFIG


@given(names.filter(lambda name: not set(name) & set("\"'\\")), names)
def test_paths_are_read_back_as_they_were_given(directory, file):
    text = render(f"/{directory}/device-agent", f"/etc/{file}")
    assert unit.command_of(text) == Path(f"/{directory}/device-agent")
    assert unit.config_file_of(text) == Path(f"/etc/{file}")


@pytest.mark.parametrize(
    "paths",
    [
        pytest.param({"config": "/etc/a\nExecStartPre=/bin/true"}, id="line-end-adds-no-line"),
        pytest.param({"command": "/opt/it's/device-agent"}, id="systemd-refuses-a-quote"),
    ],
)
def test_a_path_that_a_unit_cannot_hold_is_refused(paths):
    with pytest.raises(AgentError, match="path"):
        render(**paths)


@pytest.mark.parametrize("option", ["--config /etc/a.yaml", "--config=/etc/a.yaml"])
def test_the_file_of_a_unit_written_by_hand_is_found(option):
    assert unit.config_file_of(f"ExecStart=/bin/device-agent run {option}\n") == Path("/etc/a.yaml")
