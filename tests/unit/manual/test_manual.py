"""The manual and deploy/ are held to the code."""

import ast
import importlib
import re
import shlex
from pathlib import Path

import pytest
import yaml

from agent.cli.main import COMMANDS, main
from agent.config import Config, load_config
from tests.support import manual
from tests.support.needs import ROOT

CONFIG_KEYS = set(Config.__struct_encode_fields__)
KINDS = {"gauge", "counter", "histogram"}

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def metrics():
    """Return the type and the labels of every metric that the source makes, by name."""
    found = {}
    for file in (ROOT / "agent").rglob("*.py"):
        source = file.read_text()
        if any(kind in source for kind in KINDS):
            found |= dict(metrics_in(ast.parse(source)))
    return found


def metrics_in(tree):
    constants = {
        ast.unparse(node.targets[0]): node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
    }
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        kind = ast.unparse(call.func).rpartition(".")[2].removesuffix("_family")
        if kind in KINDS and call.args and isinstance(call.args[0], ast.Constant):
            labels = call.args[2] if call.args[2:] else ast.List([])
            labels = constants.get(ast.unparse(labels), labels)
            yield call.args[0].value, (kind, list(ast.literal_eval(labels)))


def test_the_metrics_page_lists_each_metric_with_its_type_and_labels(metrics):
    text = (ROOT / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \|(.*?)\|", text, re.MULTILINE)
    assert {name: (kind, re.findall(r"\w+", labels)) for name, kind, labels in rows} == metrics


def test_no_page_rule_or_panel_names_a_metric_that_does_not_exist(metrics):
    files = [*manual.PAGES, *filter(Path.is_file, (ROOT / "deploy").glob("*/*"))]
    named = {name for file in files for name in prefixed_names(file)}
    whole = {re.sub(r"_(bucket|sum|count)$", "", name) for name in named if name[-1] != "_"}
    role = ROOT / "deploy/ansible"
    variables = prefixed_names(role / "roles/device_agent/defaults/main.yaml")
    assert whole - metrics.keys() - variables - prefixed_names(role / "site.yaml") == set()


def prefixed_names(file):
    return set(re.findall(r"device_agent_(\w+)", file.read_text()))


def test_each_alert_has_a_runbook_entry_and_a_test():
    directory = ROOT / "deploy/prometheus"
    (group,) = yaml.safe_load((directory / "alerts.yaml").read_text())["groups"]
    names = [rule["alert"] for rule in group["rules"]]
    runbook = manual.section("docs/monitoring.md", "Runbook")
    assert re.findall(r"^### (.+)", runbook, re.MULTILINE) == names
    assert re.findall(r"alertname: (\w+)", (directory / "alerts.test.yaml").read_text()) == names
    for rule in group["rules"]:
        page = "{{ $externalLabels.runbook_base }}docs/monitoring.md"
        assert rule["annotations"]["runbook"] == f"{page}#{rule['alert'].lower()}"


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target.read_text()), link


def test_the_readme_links_every_page():
    readme = manual.PAGES[0].read_text()
    assert [page.name for page in manual.PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@each_page
def test_sample_configurations_in_pages_load(page, tmp_path):
    for block in manual.blocks(page.read_text(), "yaml"):
        documents = list(yaml.safe_load_all(block))
        if isinstance(documents[0], dict) and documents[0].keys() & CONFIG_KEYS:
            (tmp_path / "config.yaml").write_text(block)
            load_config(tmp_path / "config.yaml")


def test_sample_configurations_in_deploy_load_and_change_something():
    configs = [load_config(file) for file in (ROOT / "deploy/configs").glob("*.yaml")]
    assert configs
    assert Config() not in configs


def test_the_commands_that_pages_name_exist_with_their_options(capsys):
    text = "\n".join(page.read_text() for page in manual.PAGES)
    lines = re.findall(r"(?:^|`|sudo |bin/)device-agent ([a-z]+\b[^`|#\n]*)", text, re.MULTILINE)
    helps = {}
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        helps[name] = re.findall(r"-[-\w]+", capsys.readouterr().out)
    for line in lines:
        name, *words = shlex.split(line)
        assert name in helps, line
        assert {word.partition("=")[0] for word in words if word[0] == "-"} <= {*helps[name]}, line
    assert {line.split()[0] for line in lines} == set(COMMANDS)


def test_the_names_that_are_listed_as_public_exist():
    table = manual.section("docs/contributing.md", "Public Python names")
    rows = [re.findall(r"`([\w.]+)`", row) for row in re.findall(r"^\| `.*", table, re.MULTILINE)]
    assert rows
    for module, *names in rows:
        assert set(names) <= vars(importlib.import_module(module)).keys()
