"""The `controllers.sgxWebhook` section."""

from typing import Annotated

from msgspec import Meta

from agent.settings.types import Section


class SgxWebhookSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Serve Intel's SGX pod webhook.")] = False
