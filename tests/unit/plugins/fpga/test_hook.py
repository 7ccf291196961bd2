"""The hook, started exactly as its CDI spec says. Only the ioctl is a stand-in."""

import errno
import fcntl
import json
import subprocess
from pathlib import Path

import pytest

from agent.errors import AgentError
from agent.plugins.fpga import cdi, programming, sysfs
from agent.plugins.fpga.bundle import Container, Wish, read_container
from agent.plugins.fpga.checks import FpgaChecks
from agent.plugins.fpga.override import ANNOTATION, ModeOverride
from agent.plugins.fpga.settings import FpgaSettings
from agent.plugins.fpga.simulator import write_attribute
from tests.support.bitstreams import OPENCL_AFU, OPENCL_HASH, aocx, gbs, install
from tests.support.fpga import ARRIA10, NLB0, NLB3, STRATIX10, build_ioctl
from tests.support.wait import eventually, wait_until

OTHER = "0123456789abcdef0123456789abcdef"


def pairs(*afu_ids, interface_id=ARRIA10, first=1):
    return [
        entry
        for number, afu_id in enumerate(afu_ids, first)
        for entry in (f"FPGA_REGION_{number}={interface_id}", f"FPGA_AFU_{number}={afu_id}")
    ]


class Runtime:
    """Does what a container runtime does with CDI devices."""

    def __init__(self, paths, root, ioctl):
        self.bitstreams = root / "bit streams ü"
        self._paths, self._root, self._ioctl = paths, root, ioctl
        for afu_id in (NLB0, NLB3):
            install(self.bitstreams, ARRIA10, f"{afu_id}.gbs", gbs(afu_id=afu_id))

    def prepare(self, env, ports, cards):
        """Write the bundle and return its hooks."""
        cdi.write_specs(cards, self._paths, self.bitstreams)
        specs = [next(self._paths.cdi_dir.glob(f"*-{card}.yaml")).read_text() for card in cards]
        hooks = [json.loads(spec)["devices"][0]["containerEdits"]["hooks"][0] for spec in specs]
        config = {
            "process": {"env": ["HOME=/", *env]},
            "linux": {"devices": [{"path": f"/dev/{name}"} for name in ("null", *ports)]},
            "hooks": {"createRuntime": hooks},
        }
        (self._root / "config.json").write_text(json.dumps(config))
        (self._root / "state.json").write_text(json.dumps({"bundle": str(self._root)}))
        return hooks

    def start(self, hook):
        env = dict(entry.split("=", 1) for entry in hook["env"]) | {"LD_PRELOAD": self._ioctl}
        with (self._root / "state.json").open() as state:
            return subprocess.Popen(
                hook["args"],
                executable=hook["path"],
                env=env,
                cwd=self._root,
                stdin=state,
                stderr=subprocess.PIPE,
                text=True,
            )

    def create(self, env, ports=("dfl-port.0",), cards=("dfl-fme.0",)):
        """Run each hook, and return the error of the first that fails."""
        for hook in self.prepare(env, ports, cards):
            process = self.start(hook)
            error = process.communicate()[1]
            assert process.returncode == (1 if error else 0)
            if error:
                assert error.count("\n") == 1, error
                return error
        return None


@pytest.fixture(scope="module")
def ioctl(tmp_path_factory):
    return build_ioctl(tmp_path_factory.mktemp("ioctl"))


@pytest.fixture
def runtime(paths, tmp_path, ioctl):
    return Runtime(paths, tmp_path, ioctl)


async def test_an_error_reaches_the_operator_without_the_hooks_stderr(fpgas, runtime, serve, paths):
    async def warnings():
        seen = await FpgaChecks("fpga", FpgaSettings(), paths).hardware()
        return [each.message for each in seen.findings if each.level == "warning"]

    fpgas.add_card(ARRIA10, NLB0)
    served = await serve("region")
    error = runtime.create(pairs(OTHER)).removeprefix("device-agent: ").strip()
    await eventually(lambda: any(error in note for note in served.published[-1].notes))
    assert len(await warnings()) == 1

    assert runtime.create(pairs(NLB3)) is None
    await eventually(lambda: not served.published[-1].notes)
    assert await warnings() == []


async def test_doctor_judges_the_mode_that_the_node_has_set(fpgas, paths):
    fpgas.add_card(ARRIA10, NLB0)
    override = ModeOverride(paths.state_dir)
    override.follow({ANNOTATION: "region"})
    await override.save()
    checks = FpgaChecks("fpga", FpgaSettings(mode="af"), paths)
    difference, missing = (await checks.hardware()).findings
    assert "sets mode region, in place of the file's af" in difference.message
    assert ("no bitstream" in missing.message, checks.uses_cdi()) == (True, True)


def test_a_port_is_programmed_once(fpgas, runtime):
    fme = fpgas.add_card(ARRIA10, NLB0, NLB0)
    for _ in range(2):
        assert runtime.create(pairs(NLB3), ["dfl-port.1", "dfl-port.0"]) is None
    assert (fpgas.afu_id("dfl-port.0"), fpgas.afu_id("dfl-port.1")) == (NLB3, NLB0)
    assert fpgas.loads(fme) == [(0xB680, 0, 32)]


def test_the_opae_driver_gets_its_own_request(fpgas, runtime):
    fme = fpgas.add_opae_card(ARRIA10, NLB0)
    assert runtime.create(pairs(NLB3), ["intel-fpga-port.0"], [fme]) is None
    assert fpgas.afu_id("intel-fpga-port.0") == NLB3
    assert fpgas.loads(fme) == [(0xB580, 0, 32)]


def test_a_virtual_functions_port_is_programmed_by_its_index_through_the_fme(fpgas, runtime):
    fpgas.add_card(ARRIA10, NLB0)
    fme = fpgas.add_card(ARRIA10, NLB0, NLB0)
    fpgas.move_to_virtual_function(fme, "dfl-port.2")
    assert runtime.create(pairs(NLB3), ["dfl-port.2"], [fme]) is None
    assert fpgas.loads(fme) == [(0xB680, 1, 32)]


def test_a_card_that_is_right_already_does_not_end_the_hook(fpgas, runtime):
    cards = [fpgas.add_card(ARRIA10, NLB0), fpgas.add_card(ARRIA10, NLB0)]
    assert runtime.create(pairs(NLB0, NLB3), ["dfl-port.0", "dfl-port.1"], cards) is None
    assert [len(fpgas.loads(card)) for card in cards] == [0, 1]
    assert fpgas.afu_id("dfl-port.1") == NLB3


def test_each_card_gets_an_opencl_image_once_though_the_hook_runs_for_each(fpgas, runtime):
    cards = [fpgas.add_card(ARRIA10, OPENCL_AFU), fpgas.add_card(ARRIA10, NLB0)]
    install(runtime.bitstreams, ARRIA10, f"{OPENCL_HASH}.aocx", aocx())
    wishes = pairs(OPENCL_HASH, OPENCL_HASH)
    assert runtime.create(wishes, ["dfl-port.0", "dfl-port.1"], cards) is None
    assert [len(fpgas.loads(card)) for card in cards] == [1, 1]
    assert fpgas.afu_id("dfl-port.1") == OPENCL_AFU


def test_a_privileged_container_programs_only_the_card_that_it_was_given(fpgas, runtime):
    other, own = fpgas.add_card(ARRIA10, NLB0), fpgas.add_card(ARRIA10, NLB0)
    assert runtime.create(pairs(NLB3), ["dfl-port.0", "dfl-port.1"], [own]) is None
    assert (fpgas.loads(other), fpgas.afu_id("dfl-port.1")) == ([], NLB3)


def test_a_surplus_pair_fails_before_anything_is_programmed(fpgas, runtime):
    fme = fpgas.add_card(ARRIA10, NLB0)
    assert "no card is left for FPGA_REGION_2" in runtime.create(pairs(NLB3, NLB3))
    assert fpgas.loads(fme) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(None, "install the bitstream", id="absent"),
        pytest.param(b"junk", "is broken", id="broken"),
        pytest.param(gbs(afu_id=NLB3), f"holds function {NLB3}", id="another-function"),
    ],
)
def test_a_bad_bitstream_is_named_with_its_card_and_not_loaded(fpgas, runtime, content, cause):
    fme = fpgas.add_card(ARRIA10, NLB0)
    if content:
        install(runtime.bitstreams, ARRIA10, f"{OTHER}.gbs", content)
    error = runtime.create(pairs(OTHER))
    for part in (cause, f"{ARRIA10}/{OTHER}.gbs", "dfl-fme.0 at 0000:81:00.0"):
        assert part in error
    assert fpgas.loads(fme) == []


def test_a_load_that_leaves_another_function_fails(fpgas, runtime):
    fpgas.add_card(ARRIA10, NLB0)
    install(runtime.bitstreams, ARRIA10, f"{NLB3}.gbs", gbs(afu_id=NLB3, payload=OTHER.encode()))
    assert f"reports {OTHER} and not {NLB3}" in runtime.create(pairs(NLB3))


def test_a_refused_load_gives_each_drivers_reasons(fpgas, runtime):
    dfl, opae = fpgas.add_card(ARRIA10, NLB0), fpgas.add_opae_card(ARRIA10, NLB0)
    status = fpgas.directories[dfl] / "dfl-fme-mgr.0/fpga_manager/fpga3/status"
    write_attribute(status, "reconfig CRC error\nreconfig fifo overflow error")
    refused = gbs(afu_id=NLB3, payload=f"fail {errno.EIO} {0b110}".encode())
    install(runtime.bitstreams, ARRIA10, f"{NLB3}.gbs", refused)

    error = runtime.create(pairs(NLB3))
    assert "Input/output error, reconfig CRC error, reconfig fifo overflow error" in error
    error = runtime.create(pairs(NLB3), ["intel-fpga-port.0"], [opae])
    assert "Input/output error, CRC error, incompatible bitstream" in error


def test_a_second_programmer_waits_and_finds_the_work_done(fpgas, runtime):
    fme = fpgas.add_card(ARRIA10, NLB0)
    (hook,) = runtime.prepare(pairs(NLB3), ["dfl-port.0"], [fme])
    hold = fpgas.hardware(fme) / "hold"
    hold.touch()
    with runtime.start(hook) as first, runtime.start(hook) as second:
        try:
            wait_until(lambda: fpgas.loads(fme))
            for process in (first, second):
                wait_until(lambda process=process: has_open(process, fpgas.dev / fme))
        finally:
            hold.unlink()
    assert (first.returncode, second.returncode, len(fpgas.loads(fme))) == (0, 0, 1)


def has_open(process, path):
    try:
        return any(link.readlink() == path for link in Path(f"/proc/{process.pid}/fd").iterdir())
    except FileNotFoundError:  # one was closed meanwhile
        return False


def job_for(fpgas):
    fpgas.add_card(ARRIA10, NLB0)
    container = Container([Wish("1", ARRIA10, NLB0)], {"dfl-port.0"}, [])
    return programming.plan(container, sysfs.scan(fpgas.sysfs))[0]


def test_the_wait_for_another_programmer_ends(fpgas, tmp_path, monkeypatch):
    job = job_for(fpgas)
    monkeypatch.setattr(programming, "LOCK_SECONDS", 0)
    with (fpgas.dev / "dfl-fme.0").open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(AgentError, match=r"another process has had .*dfl-fme\.0 locked"):
            programming.carry_out(job, fpgas.dev, tmp_path)


def test_a_port_left_busy_by_a_failed_load_is_loaded_again(fpgas, runtime, failing_reads):
    job = job_for(fpgas)
    failing_reads[job.port.directory / "afu_id"] = errno.EBUSY
    # With no stand-in, the kernel itself refuses the request for a plain file.
    with pytest.raises(AgentError, match=f"the load of {NLB0} failed: Inappropriate ioctl"):
        programming.carry_out(job, fpgas.dev, runtime.bitstreams)


def container_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return read_container(json.dumps({"bundle": str(tmp_path)}).encode())


def test_pairs_in_numeric_order_take_the_cards_that_fit_in_numeric_order(fpgas, tmp_path):
    for number in range(11):
        fpgas.add_card(STRATIX10 if number == 3 else ARRIA10, NLB0)
    env = [*pairs(NLB3, first=10), *pairs(NLB0, first=9), *pairs(OTHER, interface_id=STRATIX10)]
    devices = [{"path": f"/dev/dfl-port.{number}"} for number in (10, 3, 2)]
    container = container_with(tmp_path, {"process": {"env": env}, "linux": {"devices": devices}})

    jobs = programming.plan(container, sysfs.scan(fpgas.sysfs))

    assert [(job.wish.afu_id, job.card.name) for job in jobs] == [
        (OTHER, "dfl-fme.3"),
        (NLB0, "dfl-fme.2"),
        (NLB3, "dfl-fme.10"),
    ]


def test_the_last_of_a_repeated_variable_counts_and_is_normalised(tmp_path):
    env = [*pairs(NLB3), "FPGA_AFU_1=D8424DC4-A4A3-C413-F89E-433683F9040B", "FPGA_AFU_NAME=x"]
    assert container_with(tmp_path, {"process": {"env": env}}).wishes == [("1", ARRIA10, NLB0)]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        pytest.param({}, "has no FPGA_REGION_1", id="no-pair"),
        pytest.param({"process": {"env": pairs(NLB0)[:1]}}, "FPGA_AFU_1 is missing", id="no-afu"),
        pytest.param({"process": {"env": pairs(NLB0)[1:]}}, "REGION_1 is missing", id="no-region"),
        pytest.param({"process": {"env": pairs("../../x")}}, "not an ID in hex", id="a-path"),
        pytest.param({"process": {"env": pairs("")}}, "not an ID in hex", id="empty"),
        pytest.param({"process": {"env": [1]}}, "not an OCI runtime", id="env-of-numbers"),
        pytest.param({"linux": {"devices": [{}]}}, "not an OCI runtime", id="no-device-path"),
        pytest.param([], "not a JSON object", id="a-list"),
    ],
)
def test_a_bad_container_is_explained(tmp_path, config, cause):
    with pytest.raises(AgentError, match=cause):
        container_with(tmp_path, config)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (b"", "not a JSON object"),
        (b"{}", "names no bundle"),
        (b'{"bundle": "/nonexistent"}', "/nonexistent/config.json"),
    ],
)
def test_a_bad_state_is_explained(state, cause):
    with pytest.raises(AgentError, match=cause):
        read_container(state)
