"""`device-agent config`, and the schema and reference that are held to the code."""

import json

import jsonschema
import pytest
import yaml

from agent.cli.main import main
from agent.config import load_config
from scripts import generate_reference

SAMPLE = """\
plugins:
  vgpu: {splitCount: 4, overrides: [{model: "Tesla *", hidden: true}]}
  lvm: {pools: [{volumeGroup: "no", unit: 512Mi}]}
controllers:
  nodeResource: {colocation: {enable: true}}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.yaml").write_text(SAMPLE)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_the_effective_configuration_reads_back_and_fits_the_schema(file, form, capsys):
    config = load_config(file)
    assert main(["config", "--config", str(file), "-o", form]) == 0
    file.write_text(printed := capsys.readouterr().out)
    assert load_config(file) == config
    assert main(["config", "--schema"]) == 0
    jsonschema.validate(yaml.safe_load(printed), json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("wrong", [{"splitcount": 2}, {"splitCount": 0}, {"policy": "tight"}])
def test_the_schema_catches_what_the_agent_would_refuse(wrong, capsys):
    main(["config", "--schema"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"plugins": {"vgpu": wrong}}, json.loads(capsys.readouterr().out))


def test_a_bad_file_exits_78_with_nothing_on_stdout(file, capsys):
    file.write_text("plugin: {}\n")
    assert main(["config", "--config", str(file)]) == 78
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith(f"{file}:1: plugin: unknown key; the nearest is plugins")


@pytest.mark.parametrize(
    ("words", "code"), [(["--version"], 0), (["--help"], 0), ([], 2), (["x"], 2)]
)
def test_usage(words, code):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == code


def test_the_schema_and_the_reference_are_current():
    for path, content in generate_reference.wanted().items():
        assert path.read_text() == content, "run `make reference`"


def test_every_key_is_described():
    assert [key for key, _, meaning in generate_reference.rows() if not meaning] == []
