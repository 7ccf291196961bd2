"""The configuration in force: inline, or the last good text of each key of the ConfigMap."""

from typing import Any, TypeVar

import structlog

from agent.cluster.kinds import CONFIG_MAPS
from agent.cluster.runtime.cache import State
from agent.cluster.runtime.recorder import Recorder
from agent.controllers.node_resource import names
from agent.controllers.node_resource.colocation import Colocation
from agent.controllers.node_resource.config_map import (
    Amplification,
    HostApplications,
    Key,
    Normalization,
)
from agent.controllers.node_resource.go_json import read_json
from agent.controllers.node_resource.model import Unknown
from agent.controllers.node_resource.objects import ConfigMap
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.controllers.node_resource.strategy import read_colocation
from agent.controllers.node_resource.thresholds import ThresholdConfig, read_thresholds

log = structlog.get_logger()

T = TypeVar("T")


class Configuration:
    def __init__(self, settings: NodeResourceSettings) -> None:
        self._settings = settings
        self._colocation = Key("colocation-config", read_colocation, "ColocationCfgUnmarshalFailed")
        self.normalization = Key(
            "cpu-normalization-config",
            lambda text: read_json(text, Normalization),
            "CPUNormalizationCfgUnmarshalFailed",
        )
        self.amplification = Key(
            "resource-amplification-config",
            lambda text: read_json(text, Amplification),
            "ResourceAmplificationCfgUnmarshalFailed",
        )
        self.host_applications = Key(
            "host-application-config",
            lambda text: read_json(text, HostApplications),
            "SLOCfgUnmarshalFailed",
        )
        self._thresholds = Key(
            "resource-threshold-config", read_thresholds, "SLOCfgUnmarshalFailed"
        )
        plugins = names.enabled_plugins(settings.plugins)
        in_use: dict[Key[Any], bool] = {
            self._colocation: settings.colocation is None,
            self.normalization: names.NORMALIZATION in plugins,
            self.amplification: names.AMPLIFICATION in plugins,
            self.host_applications: settings.source == "local",
            self._thresholds: settings.reads_thresholds,
        }
        self._keys = [key for key, used in in_use.items() if used]
        self._existed = False
        self._trouble = ""
        self._forbidden = False

    @property
    def colocation(self) -> Colocation | Unknown:
        return self._settings.colocation or self.value(self._colocation)

    @property
    def thresholds(self) -> ThresholdConfig | None:
        """None while there have been no good ones."""
        inline = self._settings.resource_threshold
        return ThresholdConfig(inline) if inline else self._thresholds.value

    def value(self, key: Key[T]) -> T | Unknown:
        if key.value is not None:
            return key.value
        why = key.problem or self._trouble or "it has not been read yet"
        return Unknown(f"ConfigMap {self._settings.config_map}: {why}")

    def update(self, found: ConfigMap | Unknown | None, state: State, recorder: Recorder) -> None:
        """Take up what is known of the ConfigMap, and raise an Event for each newly bad key."""
        self._forbidden = state is State.FORBIDDEN
        if isinstance(found, Unknown):
            self._trouble = found.reason
        elif found is None and self._existed:
            # As in Koordinator. A ConfigMap that is deleted and applied again resets no node.
            self._trouble = "it was deleted; its last contents stay in force until a restart"
        elif found is None:
            self._trouble = "it does not exist, so colocation is off; create it"
            for key in self._keys:
                key.update({})
        else:
            self._existed, self._trouble = True, ""
            for key in self._keys:
                if key.update(found.data):
                    log.warning("bad ConfigMap", name=found.metadata.key, reason=key.problem)
                    about = (CONFIG_MAPS, found.metadata)
                    recorder.record(*about, "Warning", key.event_reason, key.problem)

    def warnings(self) -> list[str]:
        problems = [key.problem for key in self._keys if key.problem]
        inline = self._settings.colocation
        if inline is None and self._forbidden:
            problems.append(
                f"{self._trouble}. With kubelet's credentials, write "
                "controllers.nodeResource.colocation inline; with others, apply what "
                "`device-agent manifests` prints"
            )
        elif inline is None and self._trouble:
            problems.append(self._trouble)
        warnings = [f"ConfigMap {self._settings.config_map}: {problem}" for problem in problems]
        if inline is not None and inline.enable is None:
            warnings.append("nothing is offered; set controllers.nodeResource.colocation.enable")
        return warnings
