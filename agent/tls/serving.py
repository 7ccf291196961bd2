"""A server's certificate, which follows its files.

Changed files are used from the next connection on. A pair that does not load, as in the middle
of a rotation, leaves the last good one in use.
"""

import ssl
from pathlib import Path

from agent.aio.threads import SerialExecutor
from agent.errors import AgentError

READ_SECONDS = 5


class CertificateError(AgentError):
    pass


class ServingCertificate:
    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self.pem = b""
        """The certificate that is in use."""
        self._cert_file = cert_file
        self._key_file = key_file
        self._key = b""
        self._context: ssl.SSLContext | None = None
        self._executor = SerialExecutor("tls")

    async def refresh(self) -> ssl.SSLContext:
        """Return a context that always presents the newest pair, or raise `CertificateError`.

        Reading two small files follows every kind of rotation, symbolic links included.
        """
        try:
            return await self._executor.call(self._load, deadline=READ_SECONDS)
        except OSError as error:
            raise CertificateError(
                f"cannot load {self._cert_file} with {self._key_file}: {str(error) or 'timeout'}"
            ) from error

    def _load(self) -> ssl.SSLContext:
        files = self._cert_file.read_bytes(), self._key_file.read_bytes()
        if self._context is None or files != (self.pem, self._key):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.minimum_version = ssl.TLSVersion.TLSv1_2
            # Without a password OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(self._cert_file, self._key_file, password=b"")
            context.sni_callback = self._use_newest
            self._context, (self.pem, self._key) = context, files
        return self._context

    def _use_newest(self, connection: ssl.SSLObject, _name: str | None, _first: object) -> None:
        # OpenSSL calls this in every handshake, also when the client sends no server name.
        if self._context:
            connection.context = self._context
