"""The `http` and `log` sections."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from agent.core.settings import Address, Section, SettingError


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


class LogSettings(Section, frozen=True):
    level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least that is logged.")
    ] = "info"
    format: Annotated[
        Literal["auto", "console", "json"],
        Meta(description="auto is console on a terminal and in the journal, and json elsewhere."),
    ] = "auto"
