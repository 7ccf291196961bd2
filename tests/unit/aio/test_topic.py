import asyncio
import gc

from agent.aio.topic import Topic, subscribe


async def test_a_subscriber_gets_the_latest_value_at_once():
    topic = Topic(1)
    topic.publish(2)
    async for value in topic:
        assert value == 2
        break


async def test_a_slow_subscriber_skips_values_but_not_the_last():
    topic, seen = Topic(0), []
    async for value in topic:
        seen.append(value)
        if value == 100:
            break
        for later in range(1, 101):
            topic.publish(later)
    assert seen == [0, 100]


async def test_an_equal_value_wakes_nobody():
    topic = Topic((1, 2))
    changed = subscribe(topic)
    assert await changed.wait(0)
    topic.publish((1, 2))
    assert not await changed.wait(0)


async def test_one_subscription_hears_several_topics():
    first, second = Topic(0), Topic(0)
    changed = subscribe(first, second)
    await changed.wait()
    asyncio.get_running_loop().call_soon(second.publish, 1)
    assert await changed.wait(5)


def test_a_dropped_subscription_is_forgotten():
    topic = Topic(0)
    subscribe(topic)
    gc.collect(0)
    assert not topic._subscribers
