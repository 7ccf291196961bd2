"""The form of the catalog's entries: all that the rest of the agent knows of a component.

Code is named by `Lazy` references, so that reading the catalog imports only the settings.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from agent.settings.types import Section


class Lazy(Struct, frozen=True):
    """A function or class, written `module:name`, that is imported when it is first used."""

    reference: str

    @property
    def module(self) -> str:
        return self.reference.partition(":")[0]

    def load(self) -> Any:
        return pkgutil.resolve_name(self.reference)

    def __call__(self, *arguments: object, **options: object) -> Any:
        return self.load()(*arguments, **options)


class PluginEntry(Struct, frozen=True, kw_only=True):
    name: str
    """The plugin's `name`, and its key under `plugins` in the configuration."""
    settings: type[Section]
    """A `PluginSection`."""
    build: Lazy
    """The `Plugin`, built from its settings, the paths, the bus and the metrics."""
    checks: Lazy = Lazy("agent.devices.checks:PluginChecks")
    """The `PluginChecks` that `doctor` runs."""
    starter: Lazy | None = None
    """From the paths, the lines of its section in the file that `install` writes."""
    simulator: Lazy | None = None
    """The `Simulator` that stands in for its hardware in `demo`."""


class CleanUp(Struct, frozen=True, kw_only=True):
    """How `unpublish` and `uninstall` take back what a controller has put on Nodes."""

    run: Lazy
    """Awaited with a client, the settings, the Node's name and `force`. Returns lines to print."""
    what: str
    """What it removes, in words."""
    shared_names: bool = False
    """Other programs publish under the same names, so it runs only for an enabled controller."""
    option: str = ""
    """The option of `unpublish` that runs this clean-up alone, and also when it is not enabled."""


class ControllerEntry(Struct, frozen=True, kw_only=True):
    name: str
    """Its name in `status`. In camel case, this is its key under `controllers`."""
    settings: type[Section] | None = None
    """With `enabled`, unless it runs `on_demand`. A controller without settings always runs."""
    of_plugin: str = ""
    """In place of a section of its own, it has this plugin's as its settings."""
    of_controller: str = ""
    """The same for another controller's section."""
    runs_if: Callable[[Any], bool] = lambda settings: settings is None or settings.enabled
    """Whether these settings switch it on."""
    needs_state_file: str = ""
    """It runs only if `stateDir` has this file, as it finishes what an earlier run began."""
    kept_by_state_file: str = ""
    """It also runs while `stateDir` has this file, as pods still need what the file records."""
    has_unseen_holders: bool = False
    """Pods may need it although no file shows that, so it is started even on a bad file."""
    build: Lazy
    """The component, built from what `uses` names."""
    uses: tuple[str, ...]
    """`settings`, `paths`, `kubelet` (that section), `bus`, `registry`, `metrics`, `cluster`,
    another controller's name, or an attribute of one of these. A reload restarts it if one has
    changed."""
    before_devices: bool = False
    """It starts before the plugins, which wait briefly for its event `loaded`."""
    for_devices: bool = False
    """An agent with no plugin and no holders neither runs it nor asks for its rights."""
    on_demand: bool = False
    """It runs while an enabled controller uses it."""
    requirements: Lazy | None = None
    """From its settings, if it has any: the `Requirements` that `manifests` prints."""
    checks: Lazy | None = None
    """From its settings and the paths, the findings that `doctor` shows. It may block."""
    clean_up: CleanUp | None = None
    can_do_without: tuple[str, ...] = ()
    """Of `uses`, those whose absence `doctor` reports as a warning and not as a problem."""
    serves_all_nodes: Callable[[Any], bool] = lambda _settings: False
    """Whether, with these settings, it writes to other Nodes than this one."""
