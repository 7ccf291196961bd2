import pytest
import yaml

from agent.cli.main import main
from agent.controllers.operator.manifests import requirements
from agent.controllers.operator.settings import OperatorSettings


@pytest.fixture
def manifests(tmp_path, capsys):
    def manifests(webhook_server=None, **operator):
        controllers = {"operator": {"enabled": True, **operator}, "webhookServer": webhook_server}
        (tmp_path / "config").write_text(yaml.safe_dump({"controllers": controllers}))
        return main(["manifests", "--config", str(tmp_path / "config")]), *capsys.readouterr()

    return manifests


def constraints(schema):
    """What decides whether an object is valid, and what is stored of it."""
    if not isinstance(schema, dict):
        return sorted(schema) if isinstance(schema, list) else schema
    cosmetic = ("description", "format", "x-kubernetes-map-type", "fieldPath")
    return {key: constraints(value) for key, value in schema.items() if key not in cosmetic}


def test_our_crds_accept_what_intels_do(shared):
    definitions = requirements(OperatorSettings()).crds
    assert len(definitions) == 8
    for ours in definitions:
        plural = ours["spec"]["names"]["plural"]
        file = shared / f"data/intel/crds/deviceplugin.intel.com_{plural}.yaml"
        mine, theirs = (
            each["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
            for each in (ours, yaml.safe_load(file.read_text()))
        )
        assert constraints(mine) == constraints({key: theirs[key] for key in ("spec", "status")})


def test_access_is_limited_to_the_chosen_kinds_and_namespace(manifests):
    status, out, err = manifests(kinds=["qat"], namespace="plugins")
    assert (status, "gpudeviceplugins" in out, "*" in out) == (0, False, False)
    assert "webhooks are left out" in err
    assert [
        each["metadata"].get("namespace")
        for each in yaml.safe_load_all(out)
        for rule in each.get("rules", ())
        if "daemonsets" in rule["resources"]
    ] == ["plugins"]


def test_private_key_never_goes_to_the_cluster(manifests, tmp_path):
    (tmp_path / "ca").write_text("-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----\n")
    status, out, err = manifests({"url": "https://localhost", "caFile": str(tmp_path / "ca")})
    assert (status, out) == (1, "")
    assert "no key" in err


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"kinds": ["tpu"]}, "use dlb, dsa"),
        ({"imageTags": {"tpu": "0.36.0"}}, "use dlb, dsa"),
        ({"imageTags": {"gpu": "latest"}}, "like 0.36.0"),
        ({"namespace": "Not/One"}, "operator.namespace"),
    ],
)
def test_bad_setting_is_explained(manifests, settings, says):
    status, _, err = manifests(**settings)
    assert status == 78
    assert says in err
