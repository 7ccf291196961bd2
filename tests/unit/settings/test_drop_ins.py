import json

import pytest

from agent.cli.main import main
from agent.config import load_config
from agent.errors import ConfigError

MAIN = """\
plugins:
  vgpu: {splitCount: 2, policy: pack}
  lvm:
    pools: [{volumeGroup: ssd}, {volumeGroup: hdd}]
controllers:
  operator: {imageTags: {gpu: 0.35.0}}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "node.d").mkdir()
    (tmp_path / "node.yaml").write_text(MAIN)
    return tmp_path / "node.yaml"


def drop(file, name, text):
    (file.parent / "node.d" / name).write_text(text)


def test_maps_merge_and_lists_are_replaced_in_the_order_of_names(file):
    drop(file, "20-b.yaml", "plugins: {vgpu: {splitCount: 8}}")
    drop(file, "10-a.yaml", "plugins: {vgpu: {splitCount: 4}, lvm: {pools: [{volumeGroup: nvme}]}}")
    drop(file, "30-c.yaml", "controllers: {operator: {imageTags: {sgx: 0.34.0}}}")
    config = load_config(file)
    assert (config.plugins.vgpu.split_count, config.plugins.vgpu.policy) == (8, "pack")
    assert [pool.volume_group for pool in config.plugins.lvm.pools] == ["nvme"]
    assert config.controllers.operator.image_tags == {"gpu": "0.35.0", "sgx": "0.34.0"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("empty.yaml", ""),
        ("comments.yaml", "# nothing yet\n---\n"),
        ("bare.yaml", "plugins:\n  vgpu:\n    # splitCount: 8\n  lvm:\n    pools:\n"),
        *((name, "not: [valid") for name in ("x.yaml~", ".x.yaml.swp", ".#x.yaml", "x.yaml.bak")),
    ],
)
def test_an_empty_file_or_a_leftover_changes_nothing(file, name, text):
    before = load_config(file)
    drop(file, name, text)
    assert load_config(file) == before


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("plugins:\n  vgpu:\n    splitcount: 4\n", ":3: plugins.vgpu.splitcount: unknown key"),
        ("\nplugins: {vgpu: {splitCount: 0}}", ":2: plugins.vgpu.splitCount: 0 is out of range"),
        ("plugins: off", ":1: plugins: takes indented"),
        ("- a list", ":1: the file: takes indented"),
        ("log: {}\nlog: {}", ":2: log: repeated from line 1"),
        ("a: [", ":1: not valid YAML"),
        ("http: {certFile: /a}", ":1: http.certFile: TLS needs certFile and keyFile"),
    ],
)
@pytest.mark.parametrize("later", ["", "plugins: {vgpu: {splitCount: 8}}"])
def test_a_wrong_drop_in_is_named_with_its_line(file, text, problem, later):
    drop(file, "x.yaml", text)
    drop(file, "y.yaml", later)
    with pytest.raises(ConfigError) as raised:
        load_config(file)
    assert str(raised.value).startswith(f"{file.parent}/node.d/x.yaml{problem}")


def test_a_rule_that_spans_keys_sees_all_the_files(file):
    drop(file, "a.yaml", "http: {certFile: /a}")
    drop(file, "b.yaml", "http: {keyFile: /b}")
    assert str(load_config(file).http.key_file) == "/b"


def test_drop_ins_apply_without_the_default_file(file, monkeypatch):
    monkeypatch.setattr("agent.config.DEFAULT_CONFIG", file)
    file.unlink()
    drop(file, "x.yaml", "nodeName: a")
    assert load_config(file).node_name == "a"


def test_config_says_where_each_value_came_from(file, capsys):
    drop(file, "x.yaml", "plugins:\n  vgpu:\n    splitCount: 8\n")
    assert main(["config", "--config", str(file), "--origins", "-o", "json"]) == 0
    origins = {key: row["origin"] for key, row in json.loads(capsys.readouterr().out).items()}
    assert origins["plugins.vgpu.splitCount"] == f"{file.parent}/node.d/x.yaml:3"
    assert origins["plugins.vgpu.policy"] == f"{file}:2"
    assert origins["plugins.lvm.pools[1].volumeGroup"] == f"{file}:4"
    assert origins["plugins.lvm.pools[1].unit"] == "default"


@pytest.mark.parametrize(
    ("name", "reserved", "warning"),
    [
        ("x.yaml", "10", "x.yaml:1: plugins.lvm.pools[0].reserved: 10 means 10 bytes"),
        ("x.yml", "10Gi", "x.yml is not read; rename it to x.yaml"),
        *(("x.yaml", size, None) for size in ("0", "10Gi", "512Ki", "10737418240")),
    ],
)
def test_what_is_valid_but_hardly_meant_draws_a_warning(file, capsys, name, reserved, warning):
    drop(file, name, f"plugins: {{lvm: {{pools: [{{volumeGroup: a, reserved: {reserved}}}]}}}}")
    assert main(["config", "--config", str(file), "--quiet"]) == 0
    said = capsys.readouterr().err
    assert warning in said if warning else said == ""
