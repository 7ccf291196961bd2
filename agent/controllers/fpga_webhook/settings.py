"""The `controllers.fpgaWebhook` section."""

from typing import Annotated

from msgspec import Meta

from agent.settings.types import Section


class FpgaWebhookSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve the FPGA pod webhook.")] = False
