"""What `doctor` checks for FPGAs: the cards, their bitstreams, and the place for CDI specs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from agent.aio.threads import in_thread
from agent.devices.checks import FindRuntime, PluginChecks, Seen
from agent.devices.model import Device
from agent.manager.findings import Check, Finding
from agent.plugins.fpga import hook_errors, modes, names, sysfs
from agent.plugins.fpga.override import ANNOTATION, ModeOverride
from agent.plugins.fpga.settings import FpgaSettings

fpga = Check("fpga")


class FpgaChecks(PluginChecks[FpgaSettings]):
    async def hardware(self) -> Seen:
        override, findings = ModeOverride(self.paths.state_dir), []
        await override.load()
        if override.mode and override.mode != self.settings.mode:
            text = f"the Node annotation {ANNOTATION} sets mode {override.mode}"
            findings.append(fpga.ok(f"{text}, in place of the file's {self.settings.mode}"))
            self.settings = replace(self.settings, mode=override.mode)
        seen = await in_thread(self._scan, name="fpga")
        return Seen(findings + seen.findings, seen.devices)

    def uses_cdi(self) -> bool:
        return self.settings.mode == "region" or self.settings.uses_dra

    def runtime(self, find_runtime: FindRuntime, devices: Sequence[Device]) -> Iterator[Finding]:
        if self.uses_cdi():
            yield from self.cdi_directory(find_runtime)

    def is_rival_socket(self, socket: str, resource: str) -> bool:
        return resource.startswith(names.PREFIX) and socket.startswith(names.DOMAIN)

    def _scan(self) -> Seen:
        settings = self.settings
        found = sysfs.scan(self.paths.sysfs)
        partition = modes.partition(found, settings.mode)
        devices = [unit.device for unit in partition.units]
        findings = [fpga.warning(reason) for reason in partition.left_out]
        findings += [
            fpga.problem(f"{d.name} is unhealthy: {d.reason}") for d in devices if not d.healthy
        ]
        findings += map(fpga.warning, hook_errors.read(self.paths.runtime_dir))
        if settings.mode == "region":
            findings += _bitstreams(found, settings)
        summary = f"{len(devices)} served in mode {settings.mode}" if found else "no card"
        return Seen(findings or [fpga.ok(summary)], devices)


def _bitstreams(found: Sequence[sysfs.Card], settings: FpgaSettings) -> Iterator[Finding]:
    for interface in sorted({card.interface_id for card in found if card.interface_id}):
        directory = settings.bitstream_dir / interface
        if not any(path.suffix in (".gbs", ".aocx") for path in directory.glob("*")):
            yield fpga.problem(
                f"there is no bitstream in {directory}, so those cards cannot be programmed",
                "put them there as <AFU ID>.gbs, or correct plugins.fpga.bitstreamDir",
            )
