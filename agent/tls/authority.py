"""Make a CA and serving certificates with the `openssl` command.

An existing CA is used again, so renewing a certificate needs no change in the cluster.
"""

import ipaddress
import secrets
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agent.errors import AgentError
from agent.host.files import write_atomically

AUTHORITY_DAYS = 3650
OPENSSL_SECONDS = 30

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
# A file of our own: the system's adds extensions that differ between distributions.
_CONFIG = """\
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:true, pathlen:0
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
basicConstraints = critical, CA:false
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth
authorityKeyIdentifier = keyid
subjectAltName = {names}
"""


def issue(ca_file: Path, cert_file: Path, key_file: Path, hosts: Sequence[str], days: int) -> bool:
    """Write a certificate for `hosts`, and say whether the CA had to be made too."""
    for path in (ca_file, cert_file, key_file):
        if path.is_dir():
            raise AgentError(f"{path} is a directory; name a file in it")
    ca_key_file = authority_key(ca_file)
    if len({ca_file, ca_key_file, cert_file, key_file}) < 4:
        raise AgentError(
            f"caFile, certFile, keyFile and {ca_key_file} must be four different files"
        )
    is_new = not ca_file.exists()
    if is_new == ca_key_file.exists():
        there, missing = (ca_key_file, ca_file) if is_new else (ca_file, ca_key_file)
        raise AgentError(
            f"there is {there} but no {missing}; bring it back, or move {there.name} away "
            "to start a new CA"
        )
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "config").write_text(_CONFIG.format(names=", ".join(map(_alternative_name, hosts))))
        if is_new:
            _make_authority(work)
            _install(work / "ca.key", ca_key_file, 0o600)
            _install(work / "ca.crt", ca_file, 0o644)
        _make_certificate(work, ca_file, ca_key_file, days)
        _install(work / "tls.key", key_file, 0o600)
        _install(work / "tls.crt", cert_file, 0o644)
    return is_new


def authority_key(ca_file: Path) -> Path:
    return ca_file.with_suffix(".key")


def _make_authority(work: Path) -> None:
    _openssl(
        work,
        *("req", "-x509", "-config", "config", "-extensions", "authority", *_NEW_KEY),
        *("-subj", "/CN=device-agent webhook CA", "-days", str(AUTHORITY_DAYS)),
        *("-keyout", "ca.key", "-out", "ca.crt"),
    )


def _make_certificate(work: Path, ca_file: Path, ca_key_file: Path, days: int) -> None:
    _openssl(
        work,
        *("req", "-new", "-config", "config", *_NEW_KEY, "-subj", "/CN=device-agent webhook"),
        *("-keyout", "tls.key", "-out", "request"),
    )
    _openssl(
        work,
        *("x509", "-req", "-in", "request", "-extfile", "config", "-extensions", "server"),
        *("-CA", str(ca_file), "-CAkey", str(ca_key_file)),
        *("-set_serial", str(secrets.randbits(127) + 1), "-days", str(days), "-out", "tls.crt"),
    )


def _alternative_name(host: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"


def _install(made: Path, target: Path, mode: int) -> None:
    write_atomically(target, made.read_bytes(), mode=mode)


def _openssl(work: Path, *arguments: str) -> None:
    try:
        done = subprocess.run(
            ["openssl", *arguments],
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=OPENSSL_SECONDS,
        )
    except FileNotFoundError:
        raise AgentError("openssl is not on PATH; install it") from None
    except subprocess.TimeoutExpired:
        raise AgentError("openssl did not finish; is the CA's key encrypted?") from None
    if done.returncode:
        raise AgentError(f"openssl {arguments[0]} failed: {done.stderr.strip()}")
