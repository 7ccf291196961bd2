"""A change to the host as a list of steps, so that a dry run shows exactly what a real one does."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from agent.errors import AgentError


class Step(Struct, frozen=True):
    title: str
    perform: Callable[[], object]
    preview: str = ""
    """What a dry run shows under the title."""


def carry_out(steps: Iterable[Step], say: Callable[[str], None], *, dry_run: bool) -> None:
    for step in steps:
        if dry_run:
            say(f"would {step.title}")
            for line in step.preview.splitlines():
                say(f"    {line}".rstrip())
            continue
        say(step.title)
        try:
            step.perform()
        except OSError as error:
            raise AgentError(f"cannot {step.title}: {error.strerror or error}") from error
