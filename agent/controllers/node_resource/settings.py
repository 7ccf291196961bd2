"""The `controllers.nodeResource` section."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from agent.core.settings import Section


class NodeResourceSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Offer idle CPU and memory.")] = False
    scope: Annotated[Literal["node", "cluster"], Meta(description="Which Nodes.")] = "node"
    source: Annotated[Literal["local", "nodeMetric"], Meta(description="Of usage.")] = "local"
    plugins: Annotated[tuple[str, ...], Meta(description="As --noderesource-plugins.")] = ("*",)
    colocation: Annotated[dict[str, Any] | None, Meta(description="Unset: read configMap.")] = None
    config_map: Annotated[str, Meta(description="namespace/name.")] = (
        "koordinator-system/slo-controller-config"
    )
