"""No client and no reader of the log keeps the agent's process from its work."""

import contextlib
import json
import resource
import socket
import subprocess

from tests.support.agent import COMMAND


def test_idle_connections_use_up_no_descriptors_and_lock_nobody_out(make_agent):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    agent = make_agent(command=("prlimit", "--nofile=1024", COMMAND)).start()
    agent.wait_readyz()
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            idle.enter_context(socket.create_connection(agent.address.split(":")))
        for _ in range(100):
            control = idle.enter_context(socket.socket(socket.AF_UNIX))
            control.connect(str(agent.config["runtimeDir"] / "control.sock"))
        assert agent.metric("process_open_fds") < 150
        assert "ready" in agent.cli("status").stdout
    assert '"error"' not in agent.log()


def test_a_log_that_nobody_reads_is_dropped_and_counted(make_agent):
    agent = make_agent({"plugins": {"vgpu": {"enabled": False}}})
    command = [COMMAND, "run", "--config", agent.config_file]
    env = {key: str(value) for key, value in agent.env.items()}
    agent.process = subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096, env=env)
    with agent.process.stderr:
        agent.wait_readyz(timeout=60)
        agent.cli("cordon", "vgpu")
        agent.cli("uncordon", *["vgpu"] * 100)
        assert agent.metric("device_agent_log_entries_dropped_total") > 50
        assert agent.stop() == 0
        assert all(json.loads(line) for line in agent.process.stderr)


def test_a_control_request_past_a_limit_gets_a_clear_error(start_agent):
    def ask(line):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(str(agent.config["runtimeDir"] / "control.sock"))
            control.sendall(line + b"\n")
            return json.loads(control.recv(4096))["error"]

    agent = start_agent()
    assert "nested too deeply" in ask(b'{"x":' + b"[" * 60_000)
    assert "longer than 65536 bytes" in ask(b" " * 70_000)
