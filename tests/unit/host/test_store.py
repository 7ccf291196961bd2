import json
import threading

import pytest

from agent.aio.threads import SerialExecutor
from agent.host.store import Store, StoreError
from tests.support.wait import eventually


async def test_what_is_saved_comes_back_and_carries_its_version(tmp_path):
    path = tmp_path / "new/names.json"
    assert await Store(path, list[str]).load() is None
    await Store(path, list[str]).save(["a"])
    assert await Store(path, list[str]).load() == ["a"]
    assert json.loads(path.read_text()) == {"version": 1, "data": ["a"]}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "content", [b"", b'{"version": 1, "da', b'{"version": 1, "data": 7}', b"\xff"]
)
async def test_a_damaged_file_is_set_aside(tmp_path, content):
    path = tmp_path / "names.json"
    path.write_bytes(content)
    assert await Store(path, list[str]).load() is None
    assert (tmp_path / "names.json.damaged").read_bytes() == content


async def test_a_newer_release_s_file_is_left_alone(tmp_path):
    path = tmp_path / "names.json"
    path.write_text(content := '{"version": 2, "data": {"shape": "new"}}')
    store = Store(path, list[str])
    assert await store.load() is None
    with pytest.raises(StoreError, match="newer release"):
        await store.save(["a"])
    assert path.read_text() == content


async def test_a_disk_that_refuses_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"cannot write .*file/names\.json"):
        await Store(tmp_path / "file/names.json", list[str]).save([])


async def test_a_hung_call_blocks_neither_the_loop_nor_more_than_one_thread():
    executor, release = SerialExecutor("hung"), threading.Event()
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await executor.call(release.wait, deadline=0.01)
    assert [thread.name for thread in threading.enumerate()].count("hung") == 1
    release.set()
    assert await executor.call(lambda: "again", deadline=5) == "again"
    await eventually(lambda: all(thread.name != "hung" for thread in threading.enumerate()))


async def test_a_lane_works_again_after_the_system_had_no_thread_for_it(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    executor = SerialExecutor("scarce")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            await executor.call(int, deadline=5)
    assert await executor.call(int, deadline=5) == 0
