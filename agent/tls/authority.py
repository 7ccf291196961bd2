"""Make a CA and serving certificates.

An existing CA is used again, so renewing a certificate needs no change in the cluster.
"""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPrivateKeyTypes

from agent.errors import AgentError
from agent.host.files import write_atomically

AUTHORITY_DAYS = 3650


class _Pair(NamedTuple):
    certificate: x509.Certificate
    key: CertificateIssuerPrivateKeyTypes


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
    names = [_alternative_name(host) for host in hosts]
    if is_new:
        _write(_make_authority(), ca_file, ca_key_file)
    authority = _read_authority(ca_file, ca_key_file)
    _write(_make_certificate(authority, names, days), cert_file, key_file)
    return is_new


def authority_key(ca_file: Path) -> Path:
    return ca_file.with_suffix(".key")


def _make_authority() -> _Pair:
    key, name = ec.generate_private_key(ec.SECP256R1()), "device-agent webhook CA"
    certificate = (
        _draft(name, key, AUTHORITY_DAYS)
        .issuer_name(_common_name(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _Pair(certificate, key)


def _make_certificate(authority: _Pair, names: Sequence[x509.GeneralName], days: int) -> _Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    has_own_hash = isinstance(authority.key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
    certificate = (
        _draft("device-agent webhook", key, days)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(_key_identifier(authority), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(authority.key, None if has_own_hash else hashes.SHA256())
    )
    return _Pair(certificate, key)


def _draft(name: str, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        subject_name=_common_name(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _key_identifier(authority: _Pair) -> x509.AuthorityKeyIdentifier:
    """Clients find the CA by the identifier that it states, however that was computed."""
    try:
        stated = authority.certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
    except x509.ExtensionNotFound:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(stated.value)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host.isascii():
            raise AgentError(f"{host!r} is not ASCII; write the name in its xn-- form") from None
        return x509.DNSName(host)


def _read_authority(ca_file: Path, key_file: Path) -> _Pair:
    remedy = "restore the two files, or move both away to start a new CA"
    try:
        certificate = x509.load_pem_x509_certificate(ca_file.read_bytes())
        key = serialization.load_pem_private_key(key_file.read_bytes(), password=None)
        matches = key.public_key() == certificate.public_key()
    except TypeError:
        raise AgentError(f"{key_file} is encrypted; put the decrypted key there") from None
    except (ValueError, UnsupportedAlgorithm):
        raise AgentError(
            f"{ca_file} and {key_file} are not a certificate and a key in PEM; {remedy}"
        ) from None
    if not matches:
        raise AgentError(f"{key_file} is not the key of {ca_file}; {remedy}")
    return _Pair(certificate, cast(CertificateIssuerPrivateKeyTypes, key))


def _write(pair: _Pair, cert_file: Path, key_file: Path) -> None:
    pem, unencrypted = serialization.Encoding.PEM, serialization.NoEncryption()
    key = pair.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, unencrypted)
    write_atomically(key_file, key, mode=0o600)
    write_atomically(cert_file, pair.certificate.public_bytes(pem), mode=0o644)
