"""The names and scans of Intel's own test tables."""

import pytest

from agent.config import load_config
from agent.errors import AllocationError, ConfigError
from agent.plugins.fpga.names import PREFIX, af_resource
from tests.support.shared import vector_cases


@pytest.mark.parametrize("case", vector_cases("fpga.json", "afu_name", name="id"))
def test_afu_name(case):
    if case["expect"].get("error"):
        with pytest.raises(ValueError, match="hex"):
            af_resource(case["interface_id"], case["afu_id"])
    else:
        assert af_resource(case["interface_id"], case["afu_id"]) == PREFIX + case["expect"]["name"]


@pytest.mark.parametrize("text", ["", "abc", "ab cd", "abcd\n", "0xab"])
def test_only_whole_bytes_of_hex_make_a_name(text):
    with pytest.raises(ValueError, match="hex"):
        af_resource("abcd", text)


def build(tree, root):
    for path in tree["dirs"]:
        (root / path).mkdir(parents=True, exist_ok=True)
    for path in [*tree["files"], *tree["symlinks"]]:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
    for path, text in tree["files"].items():
        (root / path).write_text(text)
    for path, target in tree["symlinks"].items():
        (root / path).symlink_to(target)


@pytest.mark.parametrize("case", vector_cases("fpga.json", "scan", name="id"))
async def test_scan(case, serve, tmp_path):
    expect = case["expect"]
    build(case["tree"], tmp_path)
    if expect.get("error"):
        (tmp_path / "config.yaml").write_text(f"plugins: {{fpga: {{mode: {case['mode']}}}}}")
        with pytest.raises(ConfigError, match=r"plugins\.fpga\.mode"):
            load_config(tmp_path / "config.yaml")
        return

    served = await serve(case["mode"])

    devices = served.published[-1].devices
    assert {resource: set(ids) for resource, ids in served.listed().items()} == {
        resource: set(ids) for resource, ids in expect["resources"].items()
    }
    for device in devices:
        wanted = expect["resources"][device.resource][device.name]
        assert device.healthy == (wanted["health"] == "Healthy")
        assert list(device.numa_nodes) == wanted["numa"]
        if not device.healthy:
            with pytest.raises(AllocationError, match="unhealthy"):
                await served.allocate(device.resource, device.ids)
            continue
        edits = await served.allocate(device.resource, device.ids)
        assert [(n.container_path, n.host_path, n.permissions) for n in edits.device_nodes] == [
            (f"{tmp_path}{node}", f"{tmp_path}{node}", "rw") for node in wanted["nodes"]
        ]
        assert edits.annotations == expect["allocate_annotations"]
        assert list(edits.cdi_devices) == ([wanted["cdi_device"]] if "cdi_device" in wanted else [])
        assert (edits.envs, edits.mounts) == ({}, ())
