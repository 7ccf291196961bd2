"""What a bad configuration file means for the pods: whether the last good copy serves them."""

from pathlib import Path

from agent.config import load_config
from agent.errors import ConfigError
from agent.manager.findings import Check, Finding
from agent.service.last_good import LastGoodConfig


async def check_last_good(config_file: Path) -> list[Finding]:
    try:
        load_config(config_file)
    except ConfigError:
        if await LastGoodConfig(config_file).load_for_holders():
            text = "pods hold devices, so the agent serves with the last good configuration"
            remedy = "mend the file, and run `systemctl reload device-agent`"
            return [Check("configuration").warning(text, remedy)]
    return []
