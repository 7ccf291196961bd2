"""The webhook server, with certificates from `device-agent certificates`."""

import base64
import gzip
import io
import json
import ssl

import aiohttp
import pytest
import yaml

from agent.cli.main import main
from agent.config import load_config
from agent.errors import AgentError
from agent.webhooks.admission import AdmissionResponse
from agent.webhooks.server import WebhookServer
from tests.support.wait import eventually
from tests.unit.cluster.server import running

REVIEW = {"request": {"uid": "u1", "namespace": "ns", "object": {"a": 1}}}


def configure(path, **changes):
    files = {"caFile": "ca.crt", "certFile": "tls.crt", "keyFile": "tls.key"}
    section = {key: str(path.parent / "tls dir" / name) for key, name in files.items()}
    section |= {"listen": "127.0.0.1:0", "url": "https://127.0.0.1:9443", **changes}
    path.write_text(yaml.safe_dump({"controllers": {"webhookServer": section}}))
    return path


def certificates(config, *arguments):
    return main(["certificates", "--config", str(config), *arguments])


@pytest.fixture
def config(tmp_path):
    config = configure(tmp_path / "config.yaml")
    assert certificates(config) == 0
    return config


@pytest.fixture
def settings(config):
    return load_config(config).controllers.webhook_server


@pytest.fixture
async def webhooks(settings, metrics, monkeypatch):
    monkeypatch.setattr("agent.webhooks.server.RELOAD_SECONDS", 0.01)
    webhooks = WebhookServer(settings, metrics)
    async with running(webhooks.run()):
        await eventually(lambda: webhooks.port, timeout=30)
        yield webhooks


@pytest.fixture
def post(webhooks, settings):
    trust = ssl.create_default_context(cafile=settings.ca_file)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT

    async def post(**options):
        url = f"https://127.0.0.1:{webhooks.port}/pods"
        async with aiohttp.ClientSession() as http, http.post(url, ssl=trust, **options) as answer:
            return answer.status, await answer.text()

    return post


async def test_admission_responses_travel_in_the_envelope(webhooks, post):
    async def response_of(reviewer):
        with webhooks.route("/pods", reviewer):
            return json.loads((await post(json=REVIEW))[1])["response"]

    patch = [{"op": "add", "path": "/a", "value": 'quote " and \n'}]
    assert await response_of(lambda _: AdmissionResponse()) == {"uid": "u1", "allowed": True}
    patched = await response_of(lambda _: AdmissionResponse(patch=patch))
    assert (patched["patchType"], json.loads(base64.b64decode(patched["patch"]))) == (
        "JSONPatch",
        patch,
    )
    refused = await response_of(
        lambda request: AdmissionResponse(refusal=f"not in {request.namespace}")
    )
    assert (refused["allowed"], refused["status"]["message"]) == (False, "not in ns")
    assert (await response_of(lambda _: 1 / 0))["allowed"] is False
    assert (await post(json=REVIEW))[0] == 404


async def test_bad_bodies_are_refused_and_the_server_goes_on(webhooks, post):
    async def chunks():
        for _ in range(9):
            yield b" " * (1 << 20)

    with webhooks.route("/pods", lambda _: AdmissionResponse()):
        for body in (b"", b"\xff", b"{}", b'{"request": {}}', b'{"x":' + b"[" * 100_000):
            assert (await post(data=body))[0] == 400
        packed = gzip.compress(json.dumps(REVIEW).encode())  # it could unpack to any size
        assert (await post(data=packed, headers={"Content-Encoding": "gzip"}))[0] == 400
        # Only the length is sent: the answer must not wait for the body.
        assert (await post(data=b"", headers={"Content-Length": str(9 << 20)}))[0] == 413
        assert (await post(data=chunks()))[0] == 413
        assert (await post(data=io.BytesIO(json.dumps(REVIEW).encode().ljust(8 << 20))))[0] == 200


async def test_a_review_of_too_many_values_is_refused_unread(webhooks, post):
    crowded = {"request": {"uid": "u1", "object": {"spec": {"containers": [{}] * 700_000}}}}
    with webhooks.route("/pods", lambda _: AdmissionResponse()):
        _, answer = await post(data=io.BytesIO(json.dumps(crowded).encode()))
    assert "more than 100,000 values" in json.loads(answer)["response"]["status"]["message"]


async def test_renewed_certificate_is_served_under_the_same_ca(config, webhooks, post):
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await post(server_hostname="new.example")
    assert certificates(config, "--host", "new.example", "--days", "3") == 0
    await eventually(lambda: "is valid until" in "".join(webhooks.report().warnings))
    assert (await post(server_hostname="new.example"))[0] == 404


async def test_damaged_files_leave_the_last_certificate_in_use(settings, webhooks, post):
    settings.key_file.write_text("half a key")
    await eventually(lambda: "cannot load" in "".join(webhooks.report().warnings))
    assert (await post())[0] == 404
    assert not webhooks.report().waiting_for


async def test_missing_certificate_is_waited_for(config, settings, metrics, monkeypatch):
    monkeypatch.setattr("agent.webhooks.server.RELOAD_SECONDS", 0.01)
    settings.cert_file.unlink()
    webhooks = WebhookServer(settings, metrics)
    async with running(webhooks.run()):
        await eventually(lambda: "tls.crt" in webhooks.report().waiting_for)
        certificates(config)
        await eventually(lambda: not webhooks.report().waiting_for)


async def test_taken_port_names_the_setting(config, webhooks, metrics):
    configure(config, listen=f"127.0.0.1:{webhooks.port}")
    with pytest.raises(AgentError, match=r"webhookServer\.listen"):
        await WebhookServer(load_config(config).controllers.webhook_server, metrics).run()


def test_keys_are_private(settings):
    for key in (settings.key_file, settings.ca_file.with_suffix(".key")):
        assert key.stat().st_mode & 0o777 == 0o600


def test_ca_without_its_key_is_never_replaced(config, settings, capsys):
    settings.ca_file.with_suffix(".key").unlink()
    before = settings.ca_file.read_bytes(), settings.cert_file.read_bytes()
    assert certificates(config) == 1
    assert "ca.key" in capsys.readouterr().err
    assert (settings.ca_file.read_bytes(), settings.cert_file.read_bytes()) == before


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"caFile": None}, "caFile: /"),
        ({"keyFile": None}, "set both"),
        ({"url": "http://127.0.0.1"}, "https://HOST:PORT"),
    ],
)
def test_incomplete_settings_say_what_to_write(tmp_path, capsys, changes, remedy):
    assert certificates(configure(tmp_path / "config.yaml", **changes)) == 78
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("key", ["caFile", "certFile", "keyFile"])
def test_directory_in_place_of_a_file_is_refused_before_anything_is_written(tmp_path, capsys, key):
    assert certificates(configure(tmp_path / "config.yaml", **{key: str(tmp_path)})) == 1
    assert "is a directory" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]
