"""What `doctor` checks for LVM: each pool, by the rules that the plugin itself uses."""

from collections.abc import Set

from agent.devices.checks import PluginChecks, Seen
from agent.devices.size import too_many_ids
from agent.manager.findings import Finding
from agent.plugins.lvm.capacity import Partition, advice_on_unit, number_of, partition_pool
from agent.plugins.lvm.groups import Scan
from agent.plugins.lvm.settings import LvmSettings
from agent.plugins.lvm.tool import LvmTool
from agent.plugins.lvm.volumes import rules


class LvmChecks(PluginChecks[LvmSettings]):
    async def hardware(self) -> Seen:
        if not self.settings.pools:
            return Seen([self.check.ok("no pools")])
        groups = [pool.volume_group for pool in self.settings.pools]
        scan = await LvmTool(groups, thin_pools=self.settings.sells_thin_pools).scan()
        partitions = [partition_pool(pool, scan, {}) for pool in self.settings.pools]
        findings = list(map(self._judge, partitions))
        for pool, each in zip(self.settings.pools, partitions, strict=True):
            if text := too_many_ids(pool.resource, each.listed, advice_on_unit(pool, each.listed)):
                findings.append(self.check.warning(text))
        findings += self._unserved_volumes(scan)
        return Seen(findings, [each.device for each in partitions])

    def is_own_id(self, device_id: str, device_names: Set[str]) -> bool:
        return bool(number_of(device_id))

    def _unserved_volumes(self, scan: Scan) -> list[Finding]:
        ours = [handle for handle, _ in rules.ours(rules.within(scan, self.settings.pools))]
        if self.settings.makes_volumes or not ours:
            return []
        text = f"no pool has `volumes` on, so pods cannot mount or release volumes like {ours[0]}"
        return [self.check.warning(text, "set `volumes: true` in plugins.lvm.pools")]

    def _judge(self, partition: Partition) -> Finding:
        device = partition.device
        if not device.healthy:
            return self.check.problem(device.reason)
        if not partition.offered:
            text = f"{device.name} has nothing left to offer: {device.reason}"
            return self.check.warning(text, "free some space, or lower `reserved` or `unit`")
        return self.check.ok(f"{device.name}: {device.description}")
