"""The `http` section."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from agent.settings.types import Address, Section, SettingError


class HttpSettings(Section, frozen=True):
    listen: Annotated[Address, Meta(description="Where /metrics, /healthz and /readyz are.")] = (
        Address(":10270")
    )
    cert_file: Annotated[
        Path | None, Meta(description="A PEM certificate. With it, the port speaks only TLS.")
    ] = None
    key_file: Annotated[Path | None, Meta(description="The certificate's PEM key.")] = None

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            given = "certFile" if self.cert_file else "keyFile"
            raise SettingError(given, "TLS needs certFile and keyFile; set both or neither")
