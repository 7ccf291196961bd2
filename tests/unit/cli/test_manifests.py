import yaml

from agent.cli.main import main

NO_PLUGINS = {name: {"enabled": False} for name in ("vgpu", "lvm", "fpga")}


def granted(config, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert main(["manifests", "--config", str(tmp_path / "config.yaml")]) == 0
    objects = yaml.safe_load_all(capsys.readouterr().out)
    return {
        name for each in objects for rule in each.get("rules", ()) for name in rule["resources"]
    }


def test_a_host_without_plugins_gets_no_right_on_pods_or_nodes(tmp_path, capsys):
    config = {"controllers": {"fpgaWebhook": {"enabled": True}}}
    with_devices = granted(config, tmp_path, capsys)
    without = granted(config | {"plugins": NO_PLUGINS}, tmp_path, capsys)
    assert "fpgaregions" in without
    assert with_devices - without == {"pods", "pods/eviction", "nodes", "nodes/status", "events"}


def test_a_nodes_manifests_take_no_right_from_the_leader_of_volumes(tmp_path, capsys):
    def printed(config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        assert main(["manifests", "--config", str(tmp_path / "config.yaml")]) == 0
        return {
            (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each
            for each in yaml.safe_load_all(capsys.readouterr().out)
        }

    leader = printed({"plugins": NO_PLUGINS, "controllers": {"volumes": {"enabled": True}}})
    node = printed({"plugins": {"lvm": {"pools": [{"volumeGroup": "ssd", "volumes": True}]}}})
    assert leader | node == node | leader
    role = leader["ClusterRoleBinding", None, "device-agent-volumes"]["roleRef"]["name"]
    assert "persistentvolumes" in str(leader["ClusterRole", None, role])
