"""What `issue` makes is judged by the openssl command, which shares no code with it."""

import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from agent.errors import AgentError
from agent.tls import x509
from agent.tls.authority import issue
from tests.support.needs import ROOT, need_programs


@pytest.fixture
def openssl(tmp_path):
    need_programs("openssl")
    return lambda line: subprocess.run(["openssl", *line.split()], cwd=tmp_path, check=True)


def renew(directory):
    files = (directory / name for name in ("ca.crt", "tls.crt", "tls.key"))
    return issue(*files, ["hook.example", "fd00::1"], 3)


VERIFY = (
    "verify -x509_strict -no_check_time -purpose sslserver -CAfile ca.crt "
    "-verify_hostname hook.example -verify_ip fd00::1 tls.crt"
)


def test_a_new_ca_signs_for_the_hosts_and_the_days(tmp_path, openssl):
    assert renew(tmp_path)
    openssl(VERIFY)
    pem = (tmp_path / "tls.crt").read_bytes()
    assert timedelta(days=2.9) < x509.expiry(pem) - datetime.now(UTC) <= timedelta(days=3)
    assert x509.node_name(pem) is None


def test_the_ca_of_release_0_1_0_still_renews(tmp_path, openssl):
    stored = ROOT / "tests/fixtures/stored/0.1.0/tls"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    assert not renew(tmp_path)
    assert (tmp_path / "ca.crt").read_bytes() == (stored / "ca.crt").read_bytes()
    openssl(VERIFY)


@pytest.mark.parametrize("kind", ["rsa:2048", "ed25519"])
def test_an_administrator_s_own_ca_signs(tmp_path, openssl, kind):
    openssl(
        f"req -x509 -newkey {kind} -nodes -subj /CN=own -keyout ca.key -out ca.crt "
        "-addext keyUsage=critical,keyCertSign"
    )
    assert not renew(tmp_path)
    openssl(VERIFY)


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("genpkey -algorithm ed25519 -out ca.key", "is not the key of"),
        ("genpkey -algorithm ed25519 -aes256 -pass pass:word -out ca.key", "is encrypted"),
        ("rand -hex -out ca.crt 64", "are not a certificate and a key"),
    ],
)
def test_a_ca_that_cannot_sign_leaves_the_certificate_alone(tmp_path, openssl, command, problem):
    renew(tmp_path)
    before = (tmp_path / "tls.key").read_bytes()
    openssl(command)
    with pytest.raises(AgentError, match=problem):
        renew(tmp_path)
    assert (tmp_path / "tls.key").read_bytes() == before
