import re

import pytest

from agent.config import load_config
from agent.errors import ConfigError
from agent.plugins.vgpu.partitioning import (
    Partitioning,
    gpu_named_by,
    idle_overrides,
    partition_gpu,
)
from agent.plugins.vgpu.settings import Override, VgpuSettings
from tests.unit.plugins.vgpu.making import A, gpu, partition


def read(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"plugins: {{vgpu: {{{text}}}}}")
    return load_config(tmp_path / "config.yaml").plugins.vgpu


def test_a_whole_gpu_goes_by_its_uuid_and_slices_are_numbered_from_zero():
    assert partition(0, 1).ids == (A,)
    assert partition(0, 2).ids == (f"{A}::0", f"{A}::1")


@pytest.mark.parametrize("suffix", ["", "::0", "::12", "-0", "-12"])
def test_every_plugins_ids_name_their_gpu(suffix):
    assert gpu_named_by(A + suffix) == A


@pytest.mark.parametrize(
    ("partitioning", "slices", "mib", "percent"),
    [
        pytest.param(Partitioning(4), 2, 4096, 50, id="even-split"),
        pytest.param(Partitioning(3), 2, 5461, 66, id="rounds-down-after-summing-cores"),
        pytest.param(Partitioning(4, 1.5, 2), 1, 6144, 50, id="scaling-overcommits"),
        pytest.param(Partitioning(4, 1, 2), 3, 4096, 100, id="cores-stop-at-100"),
        pytest.param(Partitioning(200), 1, 81, 1, id="cores-never-reach-the-0-that-means-no-limit"),
        pytest.param(Partitioning(1, 1, 0.29), 1, 16384, 29, id="decimal-scaling-is-exact"),
    ],
)
def test_slice_sizes(partitioning, slices, mib, percent):
    assert (partitioning.slice_mib(16384), partitioning.core_percent(slices)) == (mib, percent)


def test_the_most_specific_override_wins_key_by_key(tmp_path):
    settings = read(
        tmp_path,
        f"""splitCount: 2, overrides: [
            {{uuid: {A}, splitCount: 8}},
            {{pciAddress: "00000000:1A:00.0", splitCount: 6, coreScaling: 2}},
            {{model: "tesla*", splitCount: 4, coreScaling: 3, resourceName: example.com/t4}}]""",
    )
    partitions = [partition_gpu(each, settings) for each in (gpu(0), gpu(1), gpu(2, model="A100"))]
    assert [(each.resource, each.partitioning) for each in partitions] == [
        ("example.com/t4", Partitioning(8, core_scaling=2)),
        ("example.com/t4", Partitioning(4, core_scaling=3)),
        ("nvidia.com/gpu", Partitioning(2)),
    ]


@pytest.mark.parametrize(
    ("facts", "settings", "why"),
    [
        pytest.param({"mig": True}, {}, "MIG mode", id="mig"),
        pytest.param(
            {}, {"split_count": 16385}, "0 MiB.*lower plugins.vgpu.splitCount", id="0-mib"
        ),
        pytest.param({}, {"overrides": (Override(model="Tesla-T4", hidden=True),)}, "hidden"),
    ],
)
def test_a_gpu_that_is_left_out_has_a_reason_and_no_ids(facts, settings, why):
    left_out = partition_gpu(gpu(0, **facts), VgpuSettings(**settings))
    assert left_out.ids == ()
    assert re.search(why, left_out.left_out)


def test_an_override_that_matches_nothing_is_named_with_what_there_is():
    settings = VgpuSettings(overrides=(Override(uuid=A), Override(model="A100")))
    (note,) = idle_overrides(settings, [gpu(0)])
    assert re.search(r"overrides\[1\].*'A100'.*found: Tesla T4", note)
    assert not list(idle_overrides(settings, [])), "without a driver nothing is known yet"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("splitCount: 0", "splitCount.*1"),
        ("memoryScaling: 0", "memoryScaling.*0"),
        ("memoryScaling: 1.0e+308", "memoryScaling.*65536"),
        ("overrides: [{uuid: x, splitCount: 0}]", r"overrides\[0\].splitCount.*1"),
        ("overrides: [{uuid: x, coreScaling: -1}]", r"overrides\[0\].coreScaling.*0"),
        ("overrides: [{splitCount: 2}]", "exactly one of uuid, pciAddress and model"),
        ("overrides: [{uuid: x, model: y}]", "exactly one of uuid, pciAddress and model"),
        ("overrides: [{pciAddress: slot3}]", "not a PCI address; write one like"),
        ("generateCdiSpec: true", "generateCdiSpec.*needs deviceListStrategy: cdi"),
        ("health: {probeInterval: 0}", "probeInterval.*above 0"),
    ],
)
def test_bad_settings_are_named(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}",
        "plugins: {vgpu: {sharing: {timeSlicing: {}}}}",
        "plugins: {vgpu: {replicas: 4}}",
        "plugins: {vgpu: {overrides: [{model: x, replicas: 4}]}}",
    ],
)
def test_a_key_of_nvidias_plugin_points_to_ours(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"another program's .* set plugins\.vgpu\.splitCount"):
        load_config(tmp_path / "config.yaml")
