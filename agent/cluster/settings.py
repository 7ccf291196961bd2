"""The `controllers.webhookServer` section."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from agent.core.settings import Address, Section


class WebhookServerSettings(Section, frozen=True):
    listen: Annotated[Address, Meta(description="Where to listen.")] = Address(":9443")
    cert_file: Annotated[Path | None, Meta(description="The serving certificate.")] = None
    key_file: Annotated[Path | None, Meta(description="Its key.")] = None
    url: Annotated[str | None, Meta(description="How the API server reaches it.")] = None
    ca_file: Annotated[Path | None, Meta(description="The CA that the API server trusts.")] = None
