"""Gives each wish of a container a card, and programs it. Blocks."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError
from agent.plugins.fpga import sysfs
from agent.plugins.fpga.bundle import Container, Wish
from agent.plugins.fpga.names import REGION_VARIABLE
from agent.plugins.fpga.sysfs import Card, Port

# A load takes seconds. This leaves time for our own before the runtime ends the hook.
LOCK_SECONDS = 60.0
_LOCK_POLL_SECONDS = 0.05


class Job(NamedTuple):
    wish: Wish
    card: Card
    port: Port


def plan(container: Container, cards: Iterable[Card]) -> list[Job]:
    """Give each wish, in order, the first unused card that fits it. Pure."""
    own = [card for card in cards if any(port.name in container.ports for port in card.ports)]
    if 0 < len(container.allocated) < len(own):
        # A privileged container has every device of the host, other pods' cards among them.
        own = [card for card in own if card.name in container.allocated]
    unused, jobs = list(own), []
    for wish in container.wishes:
        card = next((card for card in unused if card.interface_id == wish.interface_id), None)
        if card is None:
            has = ", ".join(f"{card.name} with interface {card.interface_id}" for card in own)
            raise AgentError(
                f"no card is left for {REGION_VARIABLE}_{wish.number}={wish.interface_id}; "
                f"the container has {has or 'no FPGA port'}"
            )
        unused.remove(card)
        jobs.append(Job(wish, card, next(p for p in card.ports if p.name in container.ports)))
    return jobs


def carry_out(job: Job, dev: Path, bitstream_dir: Path) -> None:
    """See to it that the port holds the function. Every error names the card."""
    try:
        with _locked(dev / job.card.name) as fme:
            if sysfs.read_afu_id(job.port.directory) != job.wish.afu_id:
                _program(job, fme, bitstream_dir)
    except (AgentError, OSError) as error:
        where = f"{job.port.name} of {job.card.name} at {job.card.address}"
        raise AgentError(f"cannot program {where}: {error}") from None


def _program(job: Job, fme: int, bitstream_dir: Path) -> None:
    # Imported here, as most runs find the function in place and need neither gzip nor ctypes.
    from agent.plugins.fpga import bitstream, ioctl

    image = bitstream.load(bitstream_dir, job.wish.interface_id, job.wish.afu_id)
    try:
        index = sysfs.read_port_index(job.port)
    except ValueError:
        raise AgentError(f"{job.port.directory}/id is not a port index") from None
    try:
        ioctl.load_port(fme, job.card.driver, index, image.payload)
    except ioctl.LoadError as error:
        causes = ", ".join([str(error), *sysfs.read_load_errors(job.card)])
        raise AgentError(f"the load of {job.wish.afu_id} failed: {causes}") from None
    loaded = sysfs.read_afu_id(job.port.directory)
    if loaded != image.afu_id:
        raise AgentError(
            f"after the load it reports {loaded or 'no function'} and not {image.afu_id}; "
            "see the kernel's log"
        )


@contextlib.contextmanager
def _locked(fme: Path) -> Iterator[int]:
    """Open an FME as its only programmer. The kernel frees the lock however we end."""
    descriptor = os.open(fme, os.O_RDWR)
    try:
        give_up_at = time.monotonic() + LOCK_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() >= give_up_at:
                raise AgentError(f"another process has had {fme} locked for {LOCK_SECONDS:g} s")
            time.sleep(_LOCK_POLL_SECONDS)
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
