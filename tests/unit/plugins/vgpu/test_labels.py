"""The Node's labels, and what `doctor` says of them and of the toolkit."""

from agent.plugins.vgpu import checks
from agent.plugins.vgpu.labels import node_labels
from agent.plugins.vgpu.settings import LabelSettings, Override, VgpuSettings
from tests.support.nvml import FakeGpu, a100
from tests.unit.plugins.vgpu.making import GPU, partition


async def test_the_labels_of_gpu_feature_discovery(rig):
    rig.install([a100(), a100()])
    (rig.paths.sysfs / "class/dmi/id").mkdir(parents=True)
    (rig.paths.sysfs / "class/dmi/id/product_name").write_text("PowerEdge XE8545\n")
    await rig.start(labels=LabelSettings(shared_suffix=True))
    await rig.until_healthy(True, True)
    assert {key.removeprefix("nvidia.com/"): v for key, v in rig.inventory.labels.items()} == {
        "gpu.present": "true",
        "gpu.machine": "PowerEdge-XE8545",
        "gpu.product": "NVIDIA-A100-SXM4-40GB-SHARED",
        "gpu.memory": "40960",
        "gpu.count": "2",
        "gpu.replicas": "2",
        "gpu.sharing-strategy": "time-slicing",
        "gpu.compute.major": "8",
        "gpu.compute.minor": "0",
        "gpu.family": "ampere",
        "mig.capable": "true",
        "mig.strategy": "none",
        "mps.capable": "false",
        "cuda.driver-version.full": "570.86.15",
        "cuda.driver-version.major": "570",
        "cuda.driver-version.minor": "86",
        "cuda.driver-version.revision": "15",
        "cuda.driver.major": "570",
        "cuda.driver.minor": "86",
        "cuda.driver.rev": "15",
        "cuda.runtime-version.full": "12.8",
        "cuda.runtime-version.major": "12",
        "cuda.runtime-version.minor": "8",
        "cuda.runtime.major": "12",
        "cuda.runtime.minor": "8",
    }
    await rig.start(labels=LabelSettings(enabled=False))
    assert rig.inventory.labels == {}


def test_labels_describe_the_commonest_served_gpu_in_valid_words():
    odd = {"model": "NVIDIA RTX (Ada) 6000 / 48GB ", "compute_capability": (8, 9)}
    partitions = [
        partition(0, 2),
        partition(1, 4, **odd),
        partition(2, 4, **odd),
        partition(3, 4, mig=True, **odd),
    ]
    labels = node_labels(partitions)
    assert [labels[f"{GPU}.{key}"] for key in ("product", "count", "replicas", "family")] == [
        "NVIDIA-RTX-Ada-6000-48GB",
        "2",
        "4",
        "ada-lovelace",
    ]


async def test_doctor_warns_of_two_models_under_one_name_and_each_name_gets_its_labels(rig):
    rig.install([FakeGpu(), a100(), a100()])
    (finding,) = (await checks.VgpuChecks("vgpu", VgpuSettings(), rig.paths).hardware()).findings
    assert (finding.level, "can get another model" in finding.message) == ("warning", True)

    overrides = (Override(model="*A100*", resource_name="example.com/a100"),)
    settings = VgpuSettings(overrides=overrides)
    (finding,) = (await checks.VgpuChecks("vgpu", settings, rig.paths).hardware()).findings
    assert finding.level == "ok"
    await rig.start(overrides=overrides)
    await rig.until_healthy(True, True, True)
    labels = rig.inventory.labels
    assert (labels[f"{GPU}.product"], labels["example.com/a100.count"]) == ("Tesla-T4", "2")


async def test_doctor_notes_a_toolkit_that_ignores_the_variable(rig, tmp_path, monkeypatch):
    rig.install()
    monkeypatch.setattr(checks, "TOOLKIT_SETTINGS", tmp_path / "config.toml")

    def ignored(setting):
        text = f"accept-nvidia-visible-devices-envvar-when-unprivileged = {setting}"
        checks.TOOLKIT_SETTINGS.write_text(text)
        found = checks.VgpuChecks("vgpu", VgpuSettings(), rig.paths).runtime(lambda: None, [])
        return any("ignores NVIDIA_VISIBLE_DEVICES" in each.message for each in found)

    assert (ignored("false"), ignored("true")) == (True, False)
