"""Applies one fault after another, and checks the node after each."""

import json
import shutil
import time
import traceback

from tests.soak import checks, evidence
from tests.soak.faults import FAULTS
from tests.soak.rig import FAULT_LIMIT, PATIENCE
from tests.soak.tally import Outcome
from tests.soak.workload import STAYING
from tests.support.cluster.node import CHECKPOINT

POLL_SECONDS = 0.2
FIRST_LEVEL_SAMPLES = 5


class Soak:
    def __init__(self, rig):
        self._rig = rig
        self._number = 0
        self._first_levels = None
        self._needs_mending = False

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
        """Return the Outcome of one fault. Raise only if the node is beyond repair."""
        rig, fault = self._rig, FAULTS[kind]
        if self._needs_mending:
            self._mend()
        self._number += 1
        rig.recoveries.clear()
        outcome, began = Outcome(kind), time.monotonic()
        logs = {log: log.stat().st_size for log in self._logs()}
        try:
            rig.workload.thin_out()
            if fault.arrivals and rig.random.random() < 0.3:
                rig.workload.arrive(may_finish=True)
                time.sleep(rig.random.random() * 0.3)  # Strike before, in or after its admission.
            fault.apply(rig)
            self._check(outcome)
        except (AssertionError, OSError, RuntimeError):
            outcome.violations.append(f"no recovery: {traceback.format_exc(limit=-3)}")
        outcome.note_recoveries(rig.recoveries)
        outcome.seconds = round(time.monotonic() - began, 1)
        if outcome.violations:
            outcome.evidence = str(self._keep_evidence(outcome, logs))
            self._needs_mending = True
        return outcome

    def _check(self, outcome):
        # Among its first pods, kubelet still counts the devices of ended ones as taken.
        self._rig.wait_first_pods_judged()
        # It also admits by the Node's counts, which it raises only at its next status update.
        self._rig.wait_node_counts()
        # Kubelet takes pods in order: when a new one runs, it has judged all the others.
        self._wait_for_pods(outcome, witness=self._rig.workload.arrive())
        self._wait_for_calm(outcome)

    def _wait_for_pods(self, outcome, witness=None):
        rig, deadline = self._rig, time.monotonic() + PATIENCE
        while True:
            checkpoint = rig.checkpoint()
            ended, waiting = rig.workload.review()
            for tenant, fate, status in ended:
                if fate == "lost" or (fate == "refused" and tenant is witness):
                    outcome.lost += fate == "lost"
                    outcome.violations.append(f"{tenant.name} was {fate}: {json.dumps(status)}")
                elif fate == "refused":
                    outcome.refusals.append(status.get("message", ""))
            bookings = rig.workload.live(checkpoint.bookings) if checkpoint else []
            if doubled := list(checks.double_bookings(bookings)):
                outcome.violations += doubled
                return
            if not waiting or time.monotonic() > deadline:
                outcome.violations += waiting
                return
            time.sleep(POLL_SECONDS)

    def _wait_for_calm(self, outcome):
        deadline = time.monotonic() + FAULT_LIMIT
        while (amiss := self._amiss(outcome)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._wait_for_pods(outcome)
        outcome.violations += amiss

    def _amiss(self, outcome):
        rig = self._rig
        assert rig.agent.is_running(), "the agent has exited"
        checkpoint, families = rig.checkpoint(), rig.metric_families()
        if not (checkpoint and families):
            return ["the checkpoint or /metrics cannot be read"]
        samples = [sample for family in families for sample in family.samples]
        bookings = rig.workload.live(checkpoint.bookings)
        outcome.levels = evidence.read_levels(rig.agent.pid, families)
        return [
            *checks.double_bookings(bookings),
            *checks.leaks(rig.workload.tenants.values(), bookings, rig.pod_resources(), samples),
            *checks.wrong_list(checkpoint.healthy, rig.expected(), bookings),
            *checks.raised_levels(outcome.levels, self._first_levels or outcome.levels),
            *checks.failing_components(samples),
        ]

    def _populate(self):
        outcome = Outcome("start")
        for _ in range(STAYING):
            self._rig.workload.arrive()
        self._wait_for_pods(outcome)
        self._wait_for_calm(outcome)
        assert not outcome.violations, f"the node is unwell without a fault: {outcome.violations}"

    def _mend(self):
        """Start afresh, so that one defect is not counted again under each later fault."""
        self._rig.workload.thin_out(0)
        FAULTS["reboot"].apply(self._rig)
        self._wait_for_pods(Outcome("mending"))
        self._populate()
        self._needs_mending = False

    def _logs(self):
        cluster = self._rig.cluster
        return [self._rig.agent.log_file, *map(cluster.log_file, ("kubelet", "containerd"))]

    def _keep_evidence(self, outcome, logs):
        directory = self._rig.directory / f"violation-{self._number}"
        directory.mkdir()
        (directory / "violations.txt").write_text("\n".join(outcome.violations))
        (directory / "metrics.txt").write_text(self._rig.agent.get("/metrics").text)
        for log, start in logs.items():
            with log.open("rb") as file:
                file.seek(start)
                (directory / log.name).write_bytes(file.read())
        if (checkpoint := self._rig.cluster.path(CHECKPOINT)).exists():
            shutil.copy(checkpoint, directory)
        return directory
