import subprocess

import pytest

from agent.cli.main import main


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("un", ["uncordon", "uninstall", "unpublish"]),
        ("status --w", ["--watch"]),
        ("status --all -o j", ["json"]),
        ("status --config ", []),  # so the shell offers file names
        ("completion z", ["zsh"]),
    ],
)
def test_bash_completes_commands_options_and_choices(capsys, line, offered):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out + (
        'COMP_WORDS=(device-agent "$@"); COMP_CWORD=$#; _device_agent; echo "${COMPREPLY[@]}"'
    )
    said = subprocess.check_output(["bash", "-c", script, "bash", *line.split(" ")], text=True)
    assert said.split() == offered
