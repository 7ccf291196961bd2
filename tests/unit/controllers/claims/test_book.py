import asyncio
import contextlib

from msgspec.structs import replace

from agent.config import Config
from agent.controllers.claims.book import ClaimBook
from agent.controllers.claims.model import Prepared
from agent.devices.claims import ClaimRef
from agent.devices.topics import Bus
from agent.plugins.vgpu.settings import DRIVER
from tests.support.wait import eventually


def claim(uid):
    return Prepared(ref=ClaimRef("ns", uid, uid), groups=(), users=(), boot_id="")


@contextlib.asynccontextmanager
async def running(state_dir, cdi_dir):
    book = ClaimBook(DRIVER, replace(Config().paths, state_dir=state_dir, cdi_dir=cdi_dir), Bus())
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(book.run())
        await book.loaded.wait()
        yield book
        task.cancel()


async def test_a_cdi_file_that_the_record_lacks_stays_until_its_claim_is_unprepared(tmp_path):
    cdi = tmp_path / "cdi"
    async with running(tmp_path / "old", cdi) as book:
        assert not book.was_lost
        await book.put(claim("earlier"))

    async with running(tmp_path / "new", cdi) as book:
        assert book.was_lost
        await book.recovered()
        await book.put(claim("later"))
        book.cdi_files.remove("later")
        await eventually(lambda: "later" in book.cdi_files.uids())
        assert await book.unrecorded() == {"earlier"}
        await book.remove("earlier")
        assert book.cdi_files.uids() == {"later"}
