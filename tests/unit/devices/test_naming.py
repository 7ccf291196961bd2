import pytest

from agent.devices.model import Inventory
from agent.devices.naming import devices_named
from tests.support.toy import toy

INVENTORY = Inventory(
    devices=(
        toy("GPU-aa", aliases=("0000:1a:00.0",), nicknames=("0", "Tesla T4", "Tesla-T4")),
        toy("GPU-bb", aliases=("0000:1b:00.0",), nicknames=("1", "NVIDIA A100", "NVIDIA-A100")),
        toy("gpu-aa"),
    )
)


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("00000000:1B:00.0", ["GPU-bb"]),
        ("1b:00.0", ["GPU-bb"]),
        ("gpu-BB", ["GPU-bb"]),
        ("0", ["GPU-aa"]),
        ("tesla t4", ["GPU-aa"]),
        ("*A100*", ["GPU-bb"]),
        (toy("a").resource, ["GPU-aa", "GPU-bb", "gpu-aa"]),
        pytest.param("gpu-aa", ["gpu-aa"], id="an-exact-name-comes-first"),
        pytest.param("?", [], id="a-pattern-means-no-number"),
        pytest.param("GPU-*", [], id="a-pattern-means-no-name"),
        ("0001:1b:00.0", []),
        ("", []),
    ],
)
def test_a_word_means_the_devices_that_a_person_would_expect(word, meant):
    assert [device.name for device in devices_named(word, INVENTORY)] == meant
