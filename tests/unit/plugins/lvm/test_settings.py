import pytest
import yaml

from agent.config import load_config
from agent.errors import ConfigError


def load_pools(tmp_path, *pools):
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump({"plugins": {"lvm": {"pools": list(pools)}}}))
    return load_config(file).plugins.lvm.pools


def test_a_pool_needs_only_its_group(tmp_path):
    (pool,) = load_pools(tmp_path, {"volumeGroup": "ssd"})

    assert (pool.resource, pool.reserved, pool.unit) == ("carina.storage.io/ssd", 10 * 2**30, 2**30)


@pytest.mark.parametrize(
    ("second", "key"),
    [
        pytest.param({"volumeGroup": "ssd", "resourceName": "a.b/c"}, "volumeGroup", id="twice"),
        pytest.param(
            {"volumeGroup": "b", "resourceName": "carina.storage.io/ssd"},
            "resourceName",
            id="one-name-for-two",
        ),
        pytest.param({"volumeGroup": "/dev/vg0"}, "volumeGroup", id="path-for-a-name"),
        pytest.param({"volumeGroup": "a+b"}, "resourceName", id="fine-for-lvm-but-not-kubelet"),
        pytest.param({"volumeGroup": "b", "unit": 0}, "unit", id="empty-unit"),
    ],
)
def test_a_wrong_pool_is_refused_by_its_key(tmp_path, second, key):
    with pytest.raises(ConfigError, match=rf"plugins\.lvm\.pools\[1\]\.{key}"):
        load_pools(tmp_path, {"volumeGroup": "ssd"}, second)
