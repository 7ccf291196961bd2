"""The view of the whole agent that `status`, `/readyz`, `/metrics` and systemd all draw on."""

import asyncio
import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.metrics_core import Metric

from agent import __version__
from agent.devices.registry import PluginRegistry
from agent.devices.topics import Bus
from agent.errors import describe
from agent.manager.components import Components
from agent.manager.report import Report
from agent.manager.supervisor import ComponentState
from agent.notice import Notice
from agent.status.model import (
    HEALTH_WORDS,
    ComponentStatus,
    PluginStatus,
    Status,
    describe_resource,
)
from agent.telemetry.metrics import counter_family, gauge_family
from agent.telemetry.stderr import STDERR

Registration = Callable[[str], tuple[bool, str]]
"""For a resource: whether it is registered, and what keeps its list from kubelet."""


class Overview:
    def __init__(
        self, components: Components, registry: PluginRegistry, bus: Bus, registration: Registration
    ) -> None:
        self.config: object = None
        self.config_error = ""
        self.started_on_last_good = False
        self.starting = True
        self._components = components
        self._registry = registry
        self._bus = bus
        self._registration = registration
        self._started = time.monotonic()
        self._unreported: dict[str, Notice] = {}

    def waiting_for(self) -> list[str]:
        """Name all that keeps the agent from being ready."""
        problems = {name: self._registration(name)[1] for name in self._bus.device_lists.value}
        for name in self._components.built:
            if report := self._report(name):
                problems[name] = report.waiting_for
        pending = {name for name, found in self._bus.inventories.value.items() if found.pending}
        for name, state in self._states().items():
            # These have nothing on offer. Any other component that is down spares the devices.
            if not state.up and (name in pending or name in self._registry.failures):
                problems[name] = f"down: {state.error}"
        if self.starting:
            problems["agent"] = "starting its controllers"
        return [f"{name}: {problem}" for name, problem in problems.items() if problem]

    def summary(self) -> str:
        """One line for `systemctl status`."""
        words = [
            f"{name} {device_list.healthy}/{device_list.capacity} healthy"
            + ("" if self._registration(name)[0] else " (not registered)")
            for name, device_list in self._bus.device_lists.value.items()
        ] or ["no devices"]
        words += [f"{name} is down" for name, s in self._states().items() if not s.up]
        if self.config_error:
            refused = "its configuration file" if self.started_on_last_good else "the last reload"
            words.append(f"{refused} was refused")
        return ", ".join(words)

    def status(self) -> Status:
        cordons = self._bus.cordons.value.names
        resources = []
        for name, device_list in sorted(self._bus.device_lists.value.items()):
            registered, problem = self._registration(name)
            resources.append(describe_resource(device_list, registered=registered, problem=problem))
        return Status(
            version=__version__,
            pid=os.getpid(),
            uptime_seconds=int(time.monotonic() - self._started),
            config_error=self.config_error,
            started_on_last_good=self.started_on_last_good,
            waiting_for=tuple(self.waiting_for()),
            cordons=tuple(sorted(cordons)),
            cordon_reasons=dict(self._bus.cordons.value.reasons),
            plugins=tuple(
                PluginStatus(
                    name, self._registry.is_enabled(name), name in cordons, inventory.notes
                )
                for name, inventory in sorted(self._bus.inventories.value.items())
            ),
            resources=tuple(resources),
            parts=tuple(
                ComponentStatus(name, state.up, state.restarts, state.error, self._report(name))
                for name, state in self._states().items()
            ),
        )

    def metrics(self) -> Iterator[Metric]:
        yield from self._device_metrics()
        yield from self._process_metrics()

    def _states(self) -> dict[str, ComponentState]:
        """A component is also down while it cannot report, or say what its holders occupy."""
        states = dict(self._components.supervisor.states)
        for name, state in states.items():
            self._report(name)
            unreported = self._unreported[name].text if name in self._unreported else ""
            if state.up and (error := self._registry.failures.get(name) or unreported):
                states[name] = ComponentState(False, state.restarts, error)
        return states

    def _report(self, name: str) -> Report | None:
        component = self._components.built.get(name)
        try:
            report: Report | None = (
                component.report() if component and hasattr(component, "report") else None
            )
        except Exception as error:
            notice = Notice("component cannot report", field="error", part=name)
            self._unreported.setdefault(name, notice).set(describe(error), exc_info=error)
            return None
        self._unreported.pop(name, None)
        return report

    def _device_metrics(self) -> Iterator[Metric]:
        device_lists = self._bus.device_lists.value
        yield gauge_family(
            "devices",
            "IDs listed to kubelet. Draining ones count as unhealthy.",
            ["resource", "health"],
            [((name, "healthy"), each.healthy) for name, each in device_lists.items()]
            + [
                ((name, "unhealthy"), each.capacity - each.healthy)
                for name, each in device_lists.items()
            ],
        )
        yield gauge_family(
            "registered",
            "1 while kubelet has the resource registered.",
            ["resource"],
            (([name], self._registration(name)[0]) for name in device_lists),
        )
        states = {
            (name, state.device.name, word): state.health is health
            for name, device_list in device_lists.items()
            for state in device_list.states
            for health, word in HEALTH_WORDS.items()
        }
        yield gauge_family(
            "physical_device_state",
            "1 for the state that a GPU, pool or card is in: healthy, draining or unhealthy.",
            ["resource", "device", "state"],
            states.items(),
        )
        held: Counter[tuple[str, ...]] = Counter()
        for each in self._bus.held():
            if each.resource in device_lists:
                pod = each.pod or each.pod_uid
                held[each.resource, each.namespace, pod, each.container] += len(each.ids)
        yield gauge_family(
            "container_devices",
            "IDs that a container holds. A pod whose name is not known yet goes by its UID.",
            ["resource", "namespace", "pod", "container"],
            held.items(),
        )

    def _process_metrics(self) -> Iterator[Metric]:
        states = self._states().items()
        yield gauge_family(
            "component_up",
            "1 while a component of the agent runs, 0 while it waits to be started again.",
            ["component"],
            (([name], state.up) for name, state in states),
        )
        yield counter_family(
            "component_restarts_total",
            "How often a component failed and was started again.",
            ["component"],
            (([name], state.restarts) for name, state in states),
        )
        yield gauge_family(
            "ready", "1 while /readyz answers 200.", [], [([], not self.waiting_for())]
        )
        yield gauge_family(
            "config_last_reload_successful",
            "0 while the agent runs on an older configuration because the file is bad.",
            [],
            [([], not self.config_error)],
        )
        yield counter_family(
            "log_entries_dropped_total",
            "Log entries that were dropped because nobody was reading stderr.",
            [],
            [([], STDERR.dropped)],
        )
        yield gauge_family(
            "tasks", "Tasks on the event loop.", [], [([], len(asyncio.all_tasks()))]
        )
        yield gauge_family(
            "build_info",
            "Always 1. The labels name the release.",
            ["version", "python"],
            [([__version__, platform.python_version()], 1)],
        )
