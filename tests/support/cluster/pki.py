"""Certificates, made with the openssl command."""

import subprocess
import uuid
from pathlib import Path


class Authority:
    """A certificate authority whose files live in ``directory``."""

    def __init__(self, directory, name, parent=None):
        self._directory = Path(directory)
        self._directory.mkdir(parents=True, exist_ok=True)
        # Python 3.13 refuses an authority that does not state its key usage.
        self.certificate, self.key = self._make(
            f"/CN={name}",
            ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,digitalSignature"],
            ["-CA", parent.certificate, "-CAkey", parent.key] if parent else [],
        )

    def server(self, *addresses):
        """Return the certificate and key files of a server on localhost and ``addresses``."""
        names = ",".join(f"IP:{address}" for address in ("127.0.0.1", *addresses))
        return self._issue("/CN=localhost", "serverAuth", f"subjectAltName=DNS:localhost,{names}")

    def client(self, user, groups=()):
        """Return one PEM file with a user's certificate and key, as kubelet keeps them."""
        subject = "".join(f"/O={group}" for group in groups) + f"/CN={user}"
        certificate, key = self._issue(subject, "clientAuth")
        both = certificate.with_suffix(".pem")
        both.write_text(certificate.read_text() + key.read_text())
        return both

    def _issue(self, subject, usage, *extensions):
        return self._make(
            subject,
            ["basicConstraints=critical,CA:FALSE", f"extendedKeyUsage={usage}", *extensions],
            ["-CA", self.certificate, "-CAkey", self.key],
        )

    def _make(self, subject, extensions, signer=()):
        stem = self._directory / uuid.uuid4().hex[:8]
        certificate, key = stem.with_suffix(".crt"), stem.with_suffix(".key")
        command = ["openssl", "req", "-x509", "-days", "30", "-nodes", "-subj", subject, *signer]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", certificate, "-keyout", key]
        for extension in extensions:
            command += ["-addext", extension]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key
