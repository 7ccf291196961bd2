import pytest

from agent.cluster.kinds import NODES
from agent.cluster.records import Meta
from tests.support.wait import eventually


@pytest.fixture
def record(cluster):
    node = Meta(name="node-1", uid="u1")
    return lambda message: cluster.recorder.record(NODES, node, "Warning", "Broken", message)


@pytest.fixture
def count(metrics):
    name = "device_agent_events_total"
    return lambda outcome: metrics.registry.get_sample_value(name, {"outcome": outcome})


async def accept(server):
    exchange = await server.next()
    exchange.reply({})
    return exchange


async def test_repeat_is_counted_and_made_anew_once_expired(server, record):
    for _ in range(2):
        record("again")
    first, patch = await accept(server), await server.next()
    patch.refuse(404)
    anew = await accept(server)
    assert first.path == "/api/v1/namespaces/default/events"
    assert patch.path == f"{first.path}/{first.body['metadata']['name']}"
    assert [(each.method, each.body["count"]) for each in (first, patch, anew)] == [
        ("POST", 1),
        ("PATCH", 2),
        ("POST", 2),
    ]


async def test_flood_is_merged_and_then_throttled(server, record, count):
    for number in range(30):
        record(f"fault {number}")
    written = [await accept(server) for _ in range(25)]
    assert [each.method for each in written] == ["POST"] * 10 + ["PATCH"] * 15
    assert written[-1].body["message"] == "(combined from similar events): fault 24"
    await eventually(lambda: count("throttled") == 5)


async def test_long_message_is_cut_between_characters(server, record):
    record("x" + "é" * 2000)
    assert (await accept(server)).body["message"] == "x" + "é" * 511


async def test_outage_is_retried_and_a_rejection_is_final(server, record, count, monkeypatch):
    monkeypatch.setattr("agent.cluster.runtime.recorder.RETRY_SECONDS", 0)
    record("first")
    record("second")
    (await server.next()).refuse(503)
    retry = await server.next()
    retry.refuse(403)
    assert [retry.body["message"], (await accept(server)).body["message"]] == ["first", "second"]
    assert count("failed") == 1


async def test_full_queue_drops_instead_of_blocking(record, count):
    for _ in range(1003):
        record("flood")
    assert count("dropped") == 3
