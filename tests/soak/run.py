"""Applies one fault after another, and checks the node after each."""

import contextlib
import json
import shutil
import time
import traceback

from tests.soak import checks, evidence
from tests.soak.controls import CONTROLS
from tests.soak.faults import FAULTS
from tests.soak.rig import FAULT_LIMIT, PATIENCE
from tests.soak.storage import SPACE, UNITS
from tests.soak.tally import Outcome
from tests.support.cluster.node import CHECKPOINT

POLL_SECONDS = 0.2
FIRST_LEVEL_SAMPLES = 5
CONTROL_LIMIT = 15  # A control's defect stays, so it need not be given the whole time to pass.
# Kubelet's answer about a claim grows with each reboot, until the agent seems to leak memory.
REBOOTS_OF_A_RESIDENT = 40


class Soak:
    def __init__(self, rig):
        self._rig = rig
        self._number = 0
        self._first_levels = None
        self._needs_mending = False
        self._reboots_at_moving_in = 0

    def start(self):
        self._rig.start()
        self._populate()
        samples = []
        for _ in range(FIRST_LEVEL_SAMPLES):  # The least of them has nothing passing in it.
            samples.append(evidence.read_levels(self._rig.agent.pid, self._rig.metric_families()))
            time.sleep(POLL_SECONDS)
        self._first_levels = {name: min(each[name] for each in samples) for name in samples[0]}
        return self._first_levels

    def apply(self, kind):
        """Return the Outcome of one fault or control. Raise only if the node is beyond repair."""
        rig = self._rig
        if self._needs_mending:
            self._mend()
        self._number += 1
        rig.recoveries, rig.findings, rig.choices = [], [], []
        outcome, began = Outcome(kind), time.monotonic()
        logs = {log: log.stat().st_size for log in self._logs()}
        try:
            if rig.reboots - self._reboots_at_moving_in >= REBOOTS_OF_A_RESIDENT:
                self._replace_pods(outcome)
            rig.workload.thin_out()
            (self._apply_control if kind in CONTROLS else self._apply_fault)(outcome)
        except Exception:
            outcome.violations.append(f"no recovery: {traceback.format_exc(limit=-3)}")
        outcome.violations += rig.findings
        for agent in (rig.agent, rig.leader):
            outcome.violations += checks.crashes(_since(agent.log_file, logs).splitlines())
        outcome.note_recoveries(rig.recoveries)
        outcome.variant = ", ".join(rig.choices)
        outcome.seconds = round(time.monotonic() - began, 1)
        if outcome.violations:
            outcome.evidence = str(self._keep_evidence(outcome, logs))
            self._needs_mending = True
        return outcome

    def _apply_fault(self, outcome):
        rig, fault = self._rig, FAULTS[outcome.kind]
        if fault.arrivals and rig.random.random() < 0.3:
            way = {"scheduled": True} if fault.planned else {}
            rig.workload.arrive(rig.workload.draw(may_finish=True, **way))
            time.sleep(rig.random.random() * 0.3)  # Strike before, in or after its admission.
        fault.apply(rig)
        self._check(outcome, planned=fault.planned)

    def _apply_control(self, outcome):
        rig, control = self._rig, CONTROLS[outcome.kind]
        rig.limit = CONTROL_LIMIT
        try:
            with contextlib.ExitStack() as undo:
                control.apply(rig, undo)
                self._check(outcome, planned=control.planned)
        finally:
            rig.limit = FAULT_LIMIT

    def _check(self, outcome, *, planned):
        rig = self._rig
        rig.watch()
        if rig.findings:
            return
        # Among its first pods, kubelet still counts the devices of ended ones as taken.
        rig.wait_first_pods_judged()
        # It also admits by the Node's counts, which it raises only at its next status update.
        rig.wait_node_counts()
        # Kubelet takes pods in order: when a new one runs, it has judged all the others.
        self._wait_for_pods(outcome, witness=rig.workload.arrive())
        if not outcome.violations:
            self._wait_for_calm(outcome)
            rig.renew_records(*rig.workload.tenants.values())
        if not outcome.violations:
            rig.look_for_remains()
        if planned:
            outcome.violations += [f"a planned step refused a pod: {x}" for x in outcome.refusals]

    def _wait_for_pods(self, outcome, witness=None):
        rig, deadline = self._rig, time.monotonic() + PATIENCE
        while True:
            rig.watch()
            ended, waiting = rig.workload.review()
            for tenant, fate, status in ended:
                lost = fate in ("lost", "wrongly evicted")
                if lost or (fate == "refused" and tenant is witness):
                    outcome.lost += lost
                    outcome.violations.append(f"{tenant.name} was {fate}: {json.dumps(status)}")
                elif fate == "refused":
                    outcome.refusals.append(status.get("message", ""))
            if not waiting or time.monotonic() > deadline:
                outcome.violations += waiting
                return
            time.sleep(POLL_SECONDS)

    def _wait_for_calm(self, outcome):
        deadline = time.monotonic() + self._rig.limit
        while (amiss := self._amiss(outcome)) and time.monotonic() < deadline:
            outcome.last_amiss = amiss[0]
            time.sleep(POLL_SECONDS)
            self._wait_for_pods(outcome)
        outcome.violations += amiss

    def _amiss(self, outcome):
        rig = self._rig
        assert rig.agent.is_running(), "the agent has exited"
        assert rig.leader.is_running(), "the leader has exited"
        checkpoint, families = rig.checkpoint(), rig.metric_families()
        if not (checkpoint and families):
            return ["the checkpoint or /metrics cannot be read"]
        samples = [sample for family in families for sample in family.samples]
        bookings = rig.workload.live(checkpoint.bookings)
        outcome.levels = evidence.read_levels(rig.agent.pid, families)
        volumes, offered = rig.workload.volumes(), rig.offered()
        space = UNITS - sum(each.units for each in volumes if each.kind != "scratch")
        tags = {name: tags for name, (_, tags) in rig.storage.group.volumes().items()}
        persistent = {each["metadata"]["name"] for each in rig.cluster.list("PersistentVolume")}
        claimants = rig.workload.claimants
        return [
            *checks.volume_leaks(volumes, tags, persistent),
            *checks.wrong_slices(offered, set(rig.claimable)),
            *checks.double_offers(rig.containers(), claimants, checkpoint.healthy, offered),
            *checks.leaks(rig.workload.tenants.values(), bookings, rig.pod_resources(), samples),
            *checks.wrong_list(checkpoint.healthy, rig.expected() | {SPACE: space}, bookings),
            *checks.raised_levels(outcome.levels, self._first_levels or outcome.levels),
            *checks.failing_components(samples),
        ]

    def _populate(self):
        outcome = Outcome("start")
        self._rig.wait_node_counts()
        self._rig.workload.move_in()
        self._reboots_at_moving_in = self._rig.reboots
        self._wait_for_pods(outcome)
        self._wait_for_calm(outcome)
        self._rig.renew_records(*self._rig.workload.tenants.values())
        amiss = outcome.violations + outcome.refusals + self._rig.findings
        assert not amiss, f"the node is unwell without a fault: {amiss}"

    def _replace_pods(self, outcome):
        self._rig.choices.append("new residents")
        self._rig.workload.clear()
        self._wait_for_pods(outcome)
        self._wait_for_calm(outcome)
        self._populate()

    def _mend(self):
        """Start afresh, so that one defect is not counted again under each later fault."""
        self._rig.workload.clear()
        if not self._rig.leader.is_running():
            self._rig.leader.start()
        FAULTS["reboot"].apply(self._rig)
        self._wait_for_pods(Outcome("mending"))
        self._rig.findings = []
        self._populate()
        self._needs_mending = False

    def _logs(self):
        """Return the name of each log, by its path."""
        rig = self._rig
        names = ("kubelet", "containerd", "scheduler", "controller-manager")
        agents = {rig.agent.log_file: "agent", rig.leader.log_file: "leader"}
        return agents | {rig.cluster.log_file(name): name for name in names}

    def _keep_evidence(self, outcome, logs):
        directory = self._rig.directory / f"violation-{self._number}"
        directory.mkdir()
        (directory / "violations.txt").write_text("\n".join(outcome.violations))
        (directory / "metrics.txt").write_text(self._rig.agent.get("/metrics").text)
        for log, name in self._logs().items():
            (directory / f"{name}.log").write_text(_since(log, logs))
        if (checkpoint := self._rig.cluster.path(CHECKPOINT)).exists():
            shutil.copy(checkpoint, directory)
        return directory


def _since(log, sizes):
    with log.open(errors="replace") as file:
        file.seek(sizes[log])
        return file.read()
